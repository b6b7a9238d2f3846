"""Notes what a log shows to be done already, so that nobody is advised to do it."""

import re

from ray_memory_exporter.support.text import OWN_LINE

RUN = "`ray-memory-exporter run`"
EXPANDABLE_SEGMENTS = "expandable_segments"

# An option's value, in a command line, an override or a printed config. A bare flag has none.
_VALUE = r"""(?:['"]?(?:[:=] ?| \.{3,80} )['"]?(\w+)|(?= --| \\))"""
# Each key is in one sentence of advice. Its pattern shows whether that is done, by the one value
# that it captures, which is empty if the match alone shows it.
_SIGNS = {
    RUN: re.escape(OWN_LINE) + "()",
    EXPANDABLE_SEGMENTS: r"expandable_segments:(\w+)\b(?!\s+to\s+avoid)",
    "Shrink the micro-batch": r"(?:ppo_micro_batch_size_per_gpu|micro_train_batch_size)"
    r"""['"]?[:= ] ?(\d+)""",
    "Gradient checkpointing": f"gradient_checkpointing{_VALUE}",
    "Offloading the optimiser": f"(?:optimizer_offload|adam_offload){_VALUE}",
    "filter_overlong_prompts": f"filter_overlong_prompts{_VALUE}",
    "disable_mm_preprocessor_cache": f"disable_mm_preprocessor_cache{_VALUE}",
    "VERL_DATAPROTO": r"VERL_DATAPROTO_SERIALIZATION_METHOD\W{1,4}numpy()",
    "NCCL_DEBUG": "NCCL INFO()",
}
_PATTERNS = {words: re.compile(sign.encode()) for words, sign in _SIGNS.items()}
# PyTorch's own message has this. A wrap may hide its start, so its sign rules out its end too.
_SUGGESTED = re.compile(rb"setting\s+(?:PYTORCH_\w+=)?expandable_segments")
_ON = (b"", b"true", b"1")
_INCIDENT = re.compile(re.escape(OWN_LINE).encode() + rb" *Incident: (\S[^\r\n]{0,300})")


class Done:
    def __init__(self) -> None:
        self.incident = ""  # the file that `run` last named
        self._is_on: dict[str, bool] = {}

    def read(self, data: bytes) -> None:
        """An option that is off for any one model still counts as off."""
        data = _SUGGESTED.sub(b"", data)
        for words, pattern in _PATTERNS.items():
            for value in pattern.findall(data):
                self._is_on[words] = self._is_on.get(words, True) and value.lower() in _ON
        for path in _INCIDENT.findall(data):
            self.incident = path.decode("utf-8", "replace")

    def __contains__(self, words: str) -> bool:
        return self._is_on.get(words, False)

    def left_of(self, advice: list[str]) -> list[str]:
        """Returns the advice without the sentences that tell of something done."""
        done = [words for words in self._is_on if words in self]
        kept = (
            " ".join(
                sentence
                for sentence in re.split(r"(?<=\.) (?=[A-Z])", text)
                if not any(words in sentence for words in done)
            )
            for text in advice
        )
        return [text for text in kept if text]
