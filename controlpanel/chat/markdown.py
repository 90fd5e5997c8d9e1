"""A model's Markdown as HTML that can run no script and load no image."""

import functools
from collections.abc import Sequence
from typing import Any

import nh3
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

LONGEST_HIGHLIGHTED = 50_000
DEEPEST = 60

_FORMATTER = HtmlFormatter(nowrap=True)
_CLEANER = nh3.Cleaner(
    tags={
        *("p", "br", "hr", "a", "em", "strong", "s", "code", "pre", "span", "div", "button", "blockquote"),
        *("ul", "ol", "li", "h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"),
    },
    attributes={"*": {"class"}, "a": {"href", "title"}, "ol": {"start"}, "button": {"type", "data-copy"}},
    # What can scroll has to be in the keyboard's reach.
    set_tag_attribute_values={"a": {"target": "_blank"}, "pre": {"tabindex": "0"}, "table": {"tabindex": "0"}},
    url_schemes={"http", "https", "mailto"},
)


@functools.lru_cache(200)
def _lexer(language: str) -> Lexer | None:
    """To find that there is none takes a look at every installed package."""
    try:
        return get_lexer_by_name(language, stripnl=False) if language else None
    except ClassNotFound:
        return None


def _highlighted(text: str, language: str) -> str:
    lexer = _lexer(language) if len(text) <= LONGEST_HIGHLIGHTED else None
    return highlight(text, lexer, _FORMATTER) if lexer else escape(text)


def code(text: str, language: str, label: str = "") -> SafeString:
    return format_html(
        '<div class="code"><div class="code-bar"><span>{}</span>'
        '<button type="button" class="quiet small" data-copy>Copy</button></div>'
        '<pre tabindex="0"><code>{}</code></pre></div>',
        label or language or "text",
        mark_safe(_highlighted(text, language)),
    )


def _fence(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return code(tokens[index].content, tokens[index].info.strip().partition(" ")[0][:30])


def _cell(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """The content security policy allows no style attribute."""
    side = str(tokens[index].attrGet("style") or "").removeprefix("text-align:")
    return f'<{tokens[index].tag} class="to-{side}">' if side else f"<{tokens[index].tag}>"


_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False, "breaks": True, "maxNesting": DEEPEST})
    .enable(["table", "strikethrough"])
    .disable(["image", "reference"])  # the second would hide a model's list of sources
)
_MARKDOWN.add_render_rule("fence", _fence)
for _rule in ("th_open", "td_open"):
    _MARKDOWN.add_render_rule(_rule, _cell)

parse = _MARKDOWN.parse


def render(text: str) -> SafeString:
    """The parser already escapes raw HTML. The cleaner is a second lock on the same door."""
    tokens = parse(text)
    if any(token.level >= DEEPEST - 2 for token in tokens):  # the parser has dropped all that follows
        return code(text, "")
    return mark_safe(_CLEANER.clean(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})))
