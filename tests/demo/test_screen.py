import re

import pytest

from ray_memory_exporter.demo import screen
from ray_memory_exporter.demo.slack import Message

ROWS = [f"  {n}{' wide' * 30}" for n in range(5)]
MESSAGES = [Message(0, f"Alert{n}", ["words " * 30], "") for n in range(6)]


@pytest.mark.parametrize(("columns", "lines"), [(80, 24), (30, 6), (200, 60)])
def test_the_live_view_fits_the_terminal_and_gives_it_back(monkeypatch, capsys, columns, lines):
    monkeypatch.setattr(screen, "is_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("LINES", str(lines))
    with screen.Screen(["An introduction."], "Status page: here") as view:
        view.show(ROWS, MESSAGES, "1 s")
        first = capsys.readouterr().out
        view.show(ROWS, MESSAGES, "2 s")
    second = capsys.readouterr().out
    drawn = {int(row): text for row, text in re.findall(r"\x1b\[(\d+);1H([^\x1b]*)", first)}
    assert max(drawn) <= lines
    assert max(map(len, drawn.values())) < columns
    assert "Status page: here" in drawn.values()
    assert ("Slack: Alert5" in drawn.values()) == (lines > 6)
    assert re.findall(r";1H([^\x1b]*)", second) == ["2 s"]
    assert second.endswith("\x1b[?1049l")


def test_elsewhere_each_message_is_printed_once(capsys):
    with screen.Screen(["An introduction."], "Status page: here") as view:
        for count in (0, 1, 1, 2):
            view.show(ROWS, MESSAGES[:count], "progress")
    output = capsys.readouterr().out
    assert re.findall(r"progress|Alert\d|\x1b", output) == ["progress", "Alert0", "Alert1"]
