"""Prints src/upslope/io/text/html_entities.inc: HTML5's named character references, as Python lists them."""

from html.entities import html5
from textwrap import wrap


def literal(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode()) + '"'


if __name__ == "__main__":
    print("// Made by tools/html_entities.py. The names are the HTML Standard's (WHATWG, CC BY 4.0).")
    entries = " ".join(f'{{"{name}",{literal(text)}}},' for name, text in sorted(html5.items()))
    print("\n".join(wrap(entries, 120, break_long_words=False)))
