"""Posting to Slack directly. Slack is a stand-in on loopback."""

import socket
import time

import pytest

from harness.slack import Slack
from ray_memory_exporter import cli
from ray_memory_exporter.notices.notice import Notice
from ray_memory_exporter.views.slack import SlackSender, Webhook


@pytest.fixture
def hook(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "hook").write_text(text, encoding)
        return str(tmp_path / "hook")

    return write


def deliver(file, *texts):
    sender = SlackSender(Webhook(file))
    for text in texts:
        sender.send(Notice(0, "RayMemoryHigh", text))
    sender.start()
    sender.stop(30)


def test_names_stay_text_and_what_waits_together_is_one_message(hook):
    with Slack() as slack:
        deliver(hook(slack.url), "<!channel> @here <http://a|b> __main__\x1b[2J", "second")
    (message,) = slack.messages
    assert (message.markup, message.pings, message.payload["mrkdwn"]) == ([], [], False)
    assert "__main__\\x1b[2J" in message.text and "second" in message.text


def test_it_waits_as_long_as_slack_asks_and_keeps_within_the_limit_on_length(hook):
    with Slack(refusals=[(429, {"Retry-After": 2}, b"")]) as slack:
        deliver(hook(slack.url), "&" * 5000, "second")
    first_try, second_try, next_message = slack.request_times
    assert second_try - first_try >= 2 and next_message - second_try >= 1
    assert len(slack.messages[0].text) <= 4000
    assert slack.messages[0].text.endswith("&amp;…")


def test_a_refusal_is_reported_without_the_url_and_is_not_repeated(hook, caplog):
    with Slack(refusals=[(410, {}, b"channel_is_archived")]) as slack:
        deliver(hook(slack.url), "lost")
    assert len(slack.request_times) == 1
    assert "channel_is_archived" in caplog.text and "/services" not in caplog.text


def test_a_slack_that_never_answers_holds_up_no_one(hook, caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        sender = SlackSender(Webhook(hook(f"http://127.0.0.1:{silent.getsockname()[1]}/x")))
        sender.start()
        for _ in range(150):
            sender.send(Notice(time.time(), "RayMemoryHigh", "x" * 3000))
        sender.stop(0.1)
    assert "an old one was dropped" in caplog.text and "did not take the last" in caplog.text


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
