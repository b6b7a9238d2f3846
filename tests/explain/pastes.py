"""The things that happen to a log between the terminal and the bug report."""

import gzip
import html
import json
import random
import re
import textwrap

ENDS = ("kept", "padded", "trimmed")


def each_line(text, change):
    return "".join(f"{change(line)}\n" for line in text.splitlines())


def wrap_at(text, column, end="kept"):
    pieces = [
        line[start : start + column]
        for line in text.splitlines()
        for start in range(0, len(line) or 1, column)
    ]
    finish = {"kept": str, "padded": lambda piece: piece.ljust(column), "trimmed": str.rstrip}[end]
    return "".join(f"{finish(piece)}\n" for piece in pieces)


def colours(text, rng):
    escape = rng.choice(["\x1b", "^[", "#033", "\ufffd", "", "\\x1b"])
    marked = re.sub(r"\(\w+ pid=\d+\)|\b\w+Error\b|\bERROR\b", "\0[36m\\g<0>\0[0m", text)
    return each_line(marked, "\0[31m{}\0[0m".format).replace("\0", escape)


def ray_prefix(text, rng):
    return each_line(text, rng.choice(["(raylet) {}", "[rank3]: {}"]).format)


def container_json(text, rng):
    def entry(line):
        record = json.dumps(
            {"log": f"{line}\n", "stream": "stderr", "time": "2026-01-02T03:04:05Z"}
        )
        return record.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")

    return each_line(text, entry)


def one_json_string(text, rng):
    return json.dumps({"status": "FAILED", "logs": text}) + "\n"


def container_timestamps(text, rng):
    form = rng.choice(["2026-01-02T03:04:05.123456789Z {}", "2026-01-02T03:04:05Z stderr F {}"])
    return each_line(text, rng.choice([form, "head-1  | {}"]).format)


def hard_wrap(text, rng):
    return wrap_at(text, rng.randint(40, 240), rng.choice(ENDS))


def word_wrap(text, rng):
    width = rng.randint(60, 160)
    return each_line(text, lambda line: textwrap.fill(line, width, break_on_hyphens=False))


def automatic_links(text, rng):
    return re.sub(r"\b\d+\.\d+\.\d+\.\d+\b", r"[\g<0>](http://\g<0>/)", text)


def line_numbers(text, rng):
    form = rng.choice(["{:>3}. {}", "{:>6}\t{}", "{}: {}", "{} {}", "{:>4} | {}", "{}:{}"])
    numbered = enumerate(text.splitlines(), rng.choice([1, 95, 4410]))
    return "".join(form.format(number, line) + "\n" for number, line in numbered)


def html_entities(text, rng):
    return html.escape(text)


def markdown_quote(text, rng):
    return each_line(text, rng.choice(["> {}", ">{}", "> > {}", "    {}"]).format)


def bug_report(text, rng):
    return (
        "### Why does my run die?\n\nIt fails after some hours. The log:\n\n"
        f"```\n{text}```\n\n"
        "**maintainer** commented:\n\nI think that is CUDA error: out of memory, or the OOM killer."
        " Did you see `reason: OOMKilled`?\n\n"
        "**reporter** commented:\n\nThere was no `OSError: [Errno 28] No space left on device`.\n"
    )


def crlf(text, rng):
    return text.replace("\n", "\r\n")


# In the order in which they can happen.
CHANGES = (
    ray_prefix,
    colours,
    automatic_links,
    container_timestamps,
    container_json,
    one_json_string,
    hard_wrap,
    word_wrap,
    line_numbers,
    html_entities,
    markdown_quote,
    bug_report,
    crlf,
)


def apply(text, changes, seed):
    rng = random.Random(seed)
    for first, second in ((hard_wrap, word_wrap), (container_json, one_json_string)):
        changes = [c for c in changes if c is not second or first not in changes]
    for change in sorted(changes, key=CHANGES.index):
        text = change(text, rng)
    return text


def utf8(text):
    return text.encode()


def utf8_with_mark(text):
    return text.encode("utf-8-sig")


def powershell(text):
    return text.replace("\r\n", "\n").replace("\n", "\r\n").encode("utf-16")


def utf16_without_mark(text):
    return text.encode("utf-16-be")


def windows_1252(text):
    return text.replace("\ufffd", "").encode("cp1252", "replace")


def gzipped(text):
    return gzip.compress(powershell(text))


ENCODINGS = (utf8, utf8_with_mark, powershell, utf16_without_mark, windows_1252, gzipped)
