"""Separates reasoning from the answer, for servers that leave a model's reasoning in its text.

A tag counts only where a model would put it: outside code, and either at the start of a line or
directly after other text. A tag inside a sentence or in quotes is kept as part of the answer.
"""

import re

from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Listener

# The adaptation for a model whose chat template writes the opening tag itself.
_OPENS_IN_THOUGHT = "opens_in_thought"
_NAMES = ("think", "thinking", "thought", "thoughts", "seed:think", "mm:think")
# These are ordinary XML elements too, so they open reasoning only at the start of a reply.
_LEADING_NAMES = ("reasoning", "reflection", "scratchpad", "inner_monologue", "analysis")
_HARMONY_FINAL = "<|channel|>final<|message|>"
_CLOSERS = {f"<{name}>": f"</{name}>" for name in _NAMES + _LEADING_NAMES} | {
    "[think]": "[/think]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",  # Cohere
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis<|message|>": "<|end|>",  # gpt-oss
}
_LEADING_ONLY = {f"<{name}>" for name in _LEADING_NAMES}
_WRAPPERS = {  # Tokens that surround the answer itself, and are dropped.
    *("<|start|>assistant", "<|channel|>commentary<|message|>", "<|end|>", "<|return|>"),
    *("<|begin_of_solution|>", "<|end_of_solution|>", "<|start_response|>", "<|end_response|>"),
}
_OPENERS = {closer: opener for opener, closer in _CLOSERS.items()}
_TAGS = {*_CLOSERS, *_OPENERS, *_WRAPPERS, _HARMONY_FINAL}
_TAG = re.compile("|".join(map(re.escape, _TAGS)), re.IGNORECASE | re.ASCII)
_TAG_START = re.compile(r"[<\[◁]")
_PREFIXES = {tag[:length] for tag in _TAGS for length in range(1, len(tag))}
_LONGEST = max(map(len, _TAGS))
_QUOTES = "`\"'“‘「(*"
_LOOKAHEAD = 12
_SUBJECT = re.compile(  # Matches the text after a tag that is the subject of a sentence.
    r" +(and|or|is|are|was|tags?|blocks?|marks|opens|closes|starts|ends|means|element)\b"
    r"| ?(标签|和 ?<|是[^，。]{0,8}标签)"
)
# Matches the text after a tag that is only being mentioned.
_MENTION = re.compile(rf"{_SUBJECT.pattern}|[,;:)”…]|\.(\s|\Z)|\.\.\.<|[`\"']([\s,.;:)}}\]]|\Z)")
_SENTENCE_ENDS = (". ", "! ", "? ")
# Harmony channels from a server that drops special tokens.
_BARE_HARMONY = re.compile(r"analysis(\S.*?)assistantfinal(.*)", re.DOTALL)


class ReasoningSplitter:
    """Takes a reply's text in pieces of any size, and passes it on as answer or as reasoning."""

    def __init__(self, listener: Listener, adaptations: Adaptations | None = None) -> None:
        self._listener, self._adaptations = listener, adaptations or Adaptations()
        self._answer: list[str] = []
        self._unread = ""  # Text that may hold the start of a tag.
        self._closer: re.Pattern[str] | None = None  # Set while inside a block of reasoning.
        self._block: list[str] = []  # The open block, with its opening tag.
        self._has_reasoned = False
        self._trim = True  # Whether whitespace is dropped before the next text.
        # If an earlier reply had only a closing tag, hold the text back until that tag arrives. See
        # `_OPENS_IN_THOUGHT`.
        self._withholding = bool(self._adaptations.get(_OPENS_IN_THOUGHT))

    def feed(self, text: str) -> None:
        if self._unread or self._closer or _TAG_START.search(text):
            self._unread += text
            self._scan(final=False)
        else:
            self._write(text)

    def note_separate_reasoning(self) -> None:
        """Note that reasoning arrived in its own field, so the text does not begin with any."""
        self._has_reasoned = True
        self._stop_withholding()

    def end(self) -> str:
        """Process the remaining text, and return the whole answer."""
        self._scan(final=True)
        if self._closer and self._answer:  # A tag in mid-answer that was never closed is text.
            self._closer = None
            self._write("".join(self._block))
        elif not (self._closer or self._answer) and self._block[:1] == ["<analysis>"]:
            # If nothing follows it, the analysis is itself the answer.
            self._reclassify_as_reasoning("")
            self._write("".join(self._block) + "</analysis>")
        if bare := _BARE_HARMONY.fullmatch("".join(self._answer)):
            self._reclassify_as_reasoning(bare[1])
            self._write(bare[2])
        self._stop_withholding()
        return "".join(self._answer)

    def _scan(self, *, final: bool) -> None:
        while self._unread:
            closer = self._closer
            if not (self._read_block(closer, final) if closer else self._read_answer(final)):
                return

    def _read_block(self, closer: re.Pattern[str], final: bool) -> bool:
        """Consume reasoning up to the closing tag. Return whether the block ended."""
        found = closer.search(self._unread)
        if thought := self._take(found.start() if found else self._safe_length(final)):
            self._block.append(thought)
            self._listener.think(thought)
        if found:
            self._take(len(found[0]))
            self._closer, self._has_reasoned = None, True
            self._trim = not self._answer or self._answer[-1].endswith("\n")
        return found is not None

    def _read_answer(self, final: bool) -> bool:
        """Consume answer text up to the next tag. Return whether a tag was consumed."""
        found = _TAG.search(self._unread)
        self._write(self._take(found.start() if found else self._safe_length(final)))
        if not found:
            return False
        after = self._unread[len(found[0]) :][:_LOOKAHEAD]
        if not final and len(after) < _LOOKAHEAD and "\n" not in after:
            return False
        written = self._take(len(found[0]))
        opens_reply = not self._answer and written.lower() in _CLOSERS
        if (_SUBJECT if opens_reply else _MENTION).match(after) or not self._apply_tag(written):
            self._write(written)
        return True

    def _apply_tag(self, written: str) -> bool:
        """Act on a tag. Return False if the tag is ordinary text in the answer."""
        tag, before = written.lower(), "".join(self._answer)
        line = before.rpartition("\n")[2]
        in_code = before.count("```") % 2 or line.replace("```", "").count("`") % 2
        closes_quote = line.endswith('"') and line.count('"') % 2 == 0
        if in_code or (line and line[-1] in _QUOTES and not closes_quote):
            return False
        ends_thought = tag in _OPENERS and (self._withholding or line.endswith(_SENTENCE_ENDS))
        if line[-1:].isspace() and not ends_thought:
            return False
        if tag.startswith("[") and not written.isupper():
            return False
        if tag in _CLOSERS:
            if (before or self._has_reasoned) and tag in _LEADING_ONLY:
                return False
            closers = f"{re.escape(_CLOSERS[tag])}|</think>|{re.escape(_HARMONY_FINAL)}"
            self._closer, self._block = re.compile(closers, re.IGNORECASE), [written]
            self._stop_withholding()
        elif before and tag not in _WRAPPERS:  # This is a closing tag without an opening one.
            opener = _OPENERS.get(tag, tag).removesuffix(">")
            if opener in before.lower() or f"{opener}>" in _LEADING_ONLY:
                return False
            if self._has_reasoned and tag != _HARMONY_FINAL:
                return False
            self._reclassify_as_reasoning(before)
            self._adaptations.put(_OPENS_IN_THOUGHT, True)
        return True

    def _reclassify_as_reasoning(self, thought: str) -> None:
        """Discard the answer so far, which has turned out to be reasoning."""
        if not self._withholding:
            self._listener.restart()
        self._listener.think(thought)
        self._answer, self._withholding, self._has_reasoned, self._trim = [], False, True, True

    def _stop_withholding(self) -> None:
        if self._withholding:
            self._withholding = False
            self._adaptations.forget(_OPENS_IN_THOUGHT)
            if self._answer:
                self._listener.write("".join(self._answer))

    def _write(self, text: str) -> None:
        if text := text.lstrip() if self._trim else text:
            self._trim = False
            self._answer.append(text)
            if not self._withholding:
                self._listener.write(text)

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _safe_length(self, final: bool) -> int:
        """Return the length of the unread text that cannot be the start of a tag."""
        text = self._unread
        starts = () if final else _TAG_START.finditer(text, max(len(text) - _LONGEST, 0))
        return next(
            (s.start() for s in starts if text[s.start() :].lower() in _PREFIXES), len(text)
        )
