import re

import pytest

from ray_memory_exporter.explain.meanings import MEANINGS
from ray_memory_exporter.explain.paste import tidy
from ray_memory_exporter.explain.squeezed import Squeezed, skim
from ray_memory_exporter.logs.catalogue import (
    builtin_signatures,
    parse_size,
    user_signature,
)
from ray_memory_exporter.notices.kinds import COUNTED_EVENTS
from ray_memory_exporter.support.errors import UserError
from tests.explain.explaining import CASES, HERE, MESSAGES

KERNEL_DUMP_HEADER = "[  pid  ]   uid  tgid total_vm      rss pgtables_bytes swapents"


def test_every_wording_has_an_example():
    logs = [*CASES, *HERE.glob("recordings/*/driver.log"), *HERE.glob("recordings/*/logs/raylet.*")]
    texts = [log.read_text("utf-8") for log in logs] + [KERNEL_DUMP_HEADER]
    texts += [line for group in MESSAGES for line in group["lines"]]
    seen = {message for text in texts for _, message, _ in Squeezed(tidy(text)).matches()}
    read = (signature for signature in builtin_signatures() if signature.level != "fact")
    assert [m.template for signature in read for m in signature.messages if m not in seen] == []


def test_skimming_finds_every_example_that_close_reading_finds():
    for line in (line for group in MESSAGES for line in group["lines"]):
        if any(not signature.line for signature, _, _ in Squeezed(tidy(line)).matches()):
            assert skim(b"", line.encode(), b""), line


def test_workers_logs_are_searched_for_few_anchors():
    counted = [each for each in builtin_signatures() if each.event and each.source == "worker"]
    assert len({message.anchor for each in counted for message in each.messages}) <= 32


def test_every_meaning_is_of_a_signature_or_a_cause():
    known = {name for each in builtin_signatures() for name in (each.name, each.cause)}
    assert {name for names in MEANINGS for name in names.split()} <= known


def test_names_are_unique_and_events_are_the_published_ones():
    signatures = builtin_signatures()
    assert len({signature.name for signature in signatures}) == len(signatures)
    counted = {signature.event for signature in signatures if signature.event and signature.counts}
    assert counted == set(COUNTED_EVENTS) - {"kernel_oom_kill"}  # which a cgroup counts


def test_every_repeat_in_a_wording_is_bounded():
    for signature in builtin_signatures():
        for message in signature.messages + signature.details:
            unescaped = re.sub(r"\\.|\[-\+\]", "", message.regex())
            assert not re.search(r"[*+]|,\}", unescaped), message.template


@pytest.mark.parametrize(
    ("text", "size"),
    [("0 bytes", 0), ("512", 512), ("1.50 GiB", 3 << 29), ("2GB", 2 << 30), ("3Ki", 3072)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("pattern", "anchor"),
    [
        (r"reward \d+ is out of range", " is out of range"),
        (r"^(?P<what>sandbox crashed): \w+", "sandbox crashed"),
        (r"(?:optional text)? done", " done"),
        (r"colou?r", "colo"),
        (r"either this|or that", ""),
        (r"(?i)any case", ""),
        (r"(?i:any case) ab", " ab"),
        (r"(?!never this)\d+", ""),
    ],
)
def test_a_users_pattern_is_anchored_only_on_text_that_it_requires(pattern, anchor):
    assert user_signature("mine", pattern).pattern_anchor == anchor


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(unclosed", "not a regular expression: missing \\)"),
        ("a{99999999999999999999}", "not a regular expression"),
        ("", "matches the empty string"),
        ("x*", "matches the empty string"),
        ("error|", "matches the empty string"),
        (r"\b", "matches the empty string"),
    ],
)
def test_a_bad_pattern_names_its_event_and_the_cause(pattern, cause):
    with pytest.raises(UserError, match=f"'mine' (is )?{cause}"):
        user_signature("mine", pattern)
