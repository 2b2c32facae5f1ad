r"""Spark escapes a quote inside a quoted value as \", where other programs double it."""

import re

_DOUBLED = r'"[^"]*+(?:""[^"]*+)*+"'
_ESCAPED = r'"[^"\\]*+(?:\\["\\][^"\\]*+)*+"'


def _cell(separator: str, first: str, second: str) -> re.Pattern[str]:
    """Return a pattern for a whole cell in either quoting style. Group 1 matches ``first``."""
    other = f"[^\n{re.escape(separator)}]"
    return re.compile(rf"(?<!{other})(?:({first})|{second})(?!{other})")


def uses_backslashes(text: str, separator: str) -> bool:
    """Whether a cell makes sense only with Spark's escapes."""
    if '\\"' not in text:
        return False
    return any(match[1] is None for match in _cell(separator, _DOUBLED, _ESCAPED).finditer(text))


def doubled(text: str, separator: str) -> str:
    """Rewrite Spark's escapes. pandas' escapechar would also eat backslashes outside quotes."""
    if "\\" not in text:
        return text

    def rewrite(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        return re.sub(r'\\(["\\])', lambda found: '""' if found[1] == '"' else "\\", match[1])

    return _cell(separator, _ESCAPED, _DOUBLED).sub(rewrite, text)
