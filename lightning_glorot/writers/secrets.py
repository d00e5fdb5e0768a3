"""Masks the credentials in a run's settings, since a report is meant to be sent around.

It works on text, so that it serves the settings of a live run and those in stored files alike.
"""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"

# These are matched against a name's words, as in "aws access key id".
_ALWAYS_SECRET = re.compile(
    r"pass ?(word|wd|phrase)|secret|credential|authorization|cookie|webhook"
    r"|(api|access|private) ?(key|token)|connection string|\b(pwd|pw|creds)\b"
)
_MAY_BE_SECRET = re.compile(r"(token|\bkey|\bauth|\bpass|\bpat|\bsig|\bsignature|\bdsn|\bjwt)s?\b")
# Models have tokens and keys of their own, such as pad_token, image_key and key_padding.
_OF_THE_MODEL = re.compile(
    r"\b(pad|bos|eos|unk|sep|cls|mask|start|end|stop|special|per|image|text|label|input|target"
    r"|output|stage|sort|monitor|metric|forward|backward) (token|key|pass)"
    r"|(token|key)s? (ids?|type|mixer|mixing|pooling|embeddings?|padding|value|order|format)$"
)
_NOTHING = re.compile(r"(True|False|None)?")
_NUMBERS = re.compile(r"[-+\d.e, \[\]()]*")

# A name and what leads to its value: 'key': …, key=…, --key … or '--key', ….
_NAME = re.compile(r"""--([\w.-]+)(?:=| +|['"], )|(?<![\w.-])([\w.-]+)['"]?(?: ?=|:(?!//)) *""")
# A stored setting may be cut off, so a value need not have its closing quote or bracket.
_VALUE = re.compile(
    r"""'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?|\w*[(\[{].*|(?:(?:Bearer|Basic) )?[^\s,;&'")\]}]*""",
    re.S,
)
_IN_URL = re.compile(
    r"""(://[^\s/:'"]*:)(?!\d+(?:[/?,]|$))(?:\S*(?=@)|[^\s/'"]+$)"""  # A password, and no port.
    r"""|(https?://)[^\s/:@'"]+(?=@)"""  # A token in place of a user's name.
)


def masked(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each value as text, without anything that is named like a credential.

    Example:
        >>> masked({"hf_token": "abc", "max_tokens": 512, "db": {"url": "pg://me:abc@host"}})
        {'hf_token': '***', 'max_tokens': '512', 'db': "{'url': 'pg://me:***@host'}"}
    """
    return {
        name: MASK if _is_secret(name, str(value)) else _masked_inside(str(value))
        for name, value in settings.items()
    }


def _masked_inside(text: str) -> str:
    text, position = _IN_URL.sub(rf"\1\2{MASK}", text), 0
    while name := _NAME.search(text, position):
        position = name.end()
        value = _VALUE.match(text, position)
        if value and _is_secret(name[1] or name[2], value[0].strip("'\"")):
            text = text[:position] + MASK + text[value.end() :]
    return text


def _is_secret(name: str, value: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    if _ALWAYS_SECRET.search(words):
        return not _NOTHING.fullmatch(value)
    is_harmless = _NOTHING.fullmatch(value) or _NUMBERS.fullmatch(value)
    return bool(_MAY_BE_SECRET.search(words)) and not (is_harmless or _OF_THE_MODEL.search(words))
