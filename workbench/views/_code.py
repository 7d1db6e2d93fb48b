"""Source code as coloured HTML, line by line."""

import itertools
from html import escape

from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Keyword, Name, Number, Operator, String, _TokenType

# Mid-tones are legible on light and dark themes. JupyterLab's CSS variables would triple the size of saved code.
_COLOURS = (
    (Comment.Preproc, "#a6d"),
    (Comment, "#888"),
    (Keyword, "#a6d"),
    (Operator.Word, "#a6d"),
    (Name.Decorator, "#a6d"),
    (Name.Function, "#38d"),
    (String, "#d55"),
    (Number, "#296"),
)


def highlighted(lines: list[str], language: str) -> list[str]:
    """Return escaped HTML for each line, with no tag left open. `language` is a name that pygments knows."""
    # Lexed as one text, since a comment or a string may span lines.
    text = "".join(line.rstrip("\r\n").replace("\n", " ") + "\n" for line in lines)
    tokens = get_lexer_by_name(language).get_tokens_unprocessed(text)
    result = [""]
    for colour, run in itertools.groupby(tokens, lambda token: _colour(token[1])):
        for index, piece in enumerate("".join(token[2] for token in run).split("\n")):
            if index:
                result.append("")
            piece = escape(piece, quote=False)
            result[-1] += f'<span style="color:{colour}">{piece}</span>' if colour and piece.strip() else piece
    return result[: len(lines)]


def _colour(kind: _TokenType) -> str | None:
    return next((colour for parent, colour in _COLOURS if kind in parent), None)
