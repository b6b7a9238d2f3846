"""Posting to Slack directly. Slack is a stand-in on loopback."""

import socket
import time

import pytest

from harness.clock import FakeClock
from harness.exporter import Exporter
from harness.run import Run
from harness.sandbox import wait_for
from harness.slack import Slack
from ray_memory_exporter import cli
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.views import slack as slack_view
from ray_memory_exporter.views.slack import SlackSender, Webhook


@pytest.fixture
def hook(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "hook").write_text(text, encoding)
        return str(tmp_path / "hook")

    return write


def deliver(file, *texts):
    """Returns the pauses that the sender made between its requests."""
    clock, pauses = FakeClock(), []
    clock.sleep = pauses.append
    sender = SlackSender(Webhook(file), clock)
    for text in texts:
        sender.send(Notice(0, "RayMemoryHigh", text))
    sender.start()
    sender.stop(30)
    return pauses


def test_names_stay_text_and_what_waits_together_is_one_message(hook):
    with Slack() as slack:
        deliver(hook(slack.url), "<!channel> @here <http://a|b> __main__\x1b[2J", "second")
    (message,) = slack.messages
    assert (message.markup, message.pings, message.payload["mrkdwn"]) == ([], [], False)
    assert "__main__\\x1b[2J" in message.text and "second" in message.text


def test_it_waits_as_long_as_slack_asks_and_keeps_within_the_limit_on_length(hook):
    with Slack(refusals=[(429, {"Retry-After": 2}, b"")]) as slack:
        pauses = deliver(hook(slack.url), "&" * 5000, "second")
    assert (pauses[:2], len(slack.request_times)) == ([2, 1], 3)
    assert len(slack.messages[0].text) <= 4000
    assert slack.messages[0].text.endswith("&amp;…")


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(slack_view, "_SPACING_SECONDS", 0.01)
    monkeypatch.setattr(slack_view, "_MAX_BACKOFF_SECONDS", 0.02)


def sending(file, *texts):
    sender = SlackSender(Webhook(file))
    for text in texts:
        sender.send(Notice(0, "RayMemoryCritical", text))
    sender.start()
    return sender


@pytest.mark.parametrize("status", [302, 401, 403, 404, 408, 410, 500])
def test_a_refused_notice_is_sent_again(hook, quick, status):
    with Slack(refusals=[(status, {}, b"")] * 5) as slack:
        sender = sending(hook(slack.url), "kept")
        slack.wait_for("kept", timeout=10)
        sender.stop(30)
    assert (len(slack.messages), sender.blind_spots(), sender.undelivered()) == (1, [], "")


@pytest.mark.parametrize("status", [400, 410])
def test_a_dead_webhook_shows_until_its_file_has_a_new_url(
    hook, quick, caplog, monkeypatch, status
):
    with Slack(refusals=[(status, {}, b"channel_is_archived")] * 9999) as old, Slack() as new:
        sender = sending(hook(old.url), "kept")
        (spot,) = wait_for(sender.blind_spots, "the blind spot")
        assert spot.cause == f"Slack has not taken 1 notice (HTTP {status}, channel_is_archived)."
        monkeypatch.setattr(slack_view, "_LATE_SECONDS", 0)
        hook(new.url)
        new.wait_for("kept", "could not be delivered then", timeout=10)
        sender.stop(30)
    assert sender.blind_spots() == []
    assert caplog.text.count("channel_is_archived") == 1 and "/services" not in caplog.text


def test_a_message_that_slack_never_takes_holds_up_no_other(hook, quick):
    bad, good = (400, {}, b"invalid_payload"), (200, {}, b"ok")
    with Slack(refusals=[bad, good, bad]) as slack:
        sender = sending(hook(slack.url), "first", "bad", "last")
        sender.stop(30)
    assert [message.text.split()[1] for message in slack.messages] == ["first", "last"]
    assert sender.undelivered() == "Slack has not taken 1 notice (HTTP 400, invalid_payload)"


def test_a_full_queue_gives_up_no_critical_notice_for_a_lesser_one(hook, quick):
    with Slack() as slack:
        sender = SlackSender(Webhook(hook(slack.url)))
        for kind in ["RayMemoryCritical"] * slack_view.MAX_WAITING + ["RayMemoryHigh"]:
            sender.send(Notice(0, kind, "x"))
        sender.start()
        sender.stop(30)
    assert sum(each.text.count("CRITICAL") for each in slack.messages) == slack_view.MAX_WAITING


def test_the_server_shows_it_and_run_says_it_at_the_end(sandbox):
    with Slack(sandbox, refusals=[(404, {}, b"no_service")] * 999) as slack:
        (sandbox.dir / "hook").write_text(slack.url)
        run = Run(sandbox, ("sh", "-c", "kill -ABRT $$"), "--slack.webhook-file=hook")
        (sandbox.dir / "job.log").touch()
        (sandbox.dir / "c.yml").write_text(
            f"log_files: [{{path: {sandbox.dir}/job.log, group: a}}]"
        )
        exporter = Exporter(sandbox, "--slack.webhook-file=hook", "--config.file=c.yml")
        (sandbox.dir / "job.log").write_text("CUDA out of memory. Tried to allocate 2.00 GiB\n")
        exporter.until(lambda s: s.all("blind_spot_info", collector="slack"), "the blind spot", 40)
        assert "no_service" in str(exporter.report()["blind_spots"])
        run.wait()
    (caveat,) = (each for each in run.report["caveats"] if "Slack" in each)
    assert "1 notice (HTTP 404, no_service)" in caveat and caveat in run.said


def test_a_slack_that_never_answers_holds_up_no_one(hook, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sender = SlackSender(Webhook(hook(f"http://127.0.0.1:{silent.getsockname()[1]}/x")))
        sender.start()
        for _ in range(150):
            sender.send(Notice(time.time(), "RayMemoryHigh", "x" * 3000))
        sender.stop(0.1)
    assert "an old one was dropped" in caplog.text and "has not taken 150 notices" in caplog.text


@pytest.mark.parametrize(
    ("form", "encoding"), [("{}", "utf-8"), ('My hook\r\n\r\n "{}" \r\n', "utf-16")]
)
def test_the_command_sends_a_test_message(hook, form, encoding):
    with Slack() as slack:
        assert (
            cli.main(["slack", "--slack.webhook-file", hook(form.format(slack.url), encoding)]) == 0
        )
    assert slack.containing("This is a test")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("https://a/secret\nhttps://b/secret", "has 2"),
        ("https://a:b/secret", "port"),
    ],
)
def test_a_bad_file_gets_one_line_that_keeps_the_secret(hook, capsys, content, cause):
    assert cli.main(["slack", "--slack.webhook-file", hook(content)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and "secret" not in line.replace("keeps_the_secret", "")
