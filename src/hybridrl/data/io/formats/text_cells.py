"""The explanation of a cell that holds text where a number is expected."""

from collections.abc import Sequence

from hybridrl.data.preprocessing.validation import DROP_HINT
from hybridrl.data.schema.column_mapping import format_category_option, format_names

MAX_SUGGESTED_CATEGORIES = 12
_PACKED_PREFIX = "BCJNG"  # The LZ4 frame signature in Base64.
PACKED_EXPLANATION = (
    "is compressed by RLlib as a pickle, which could run code and is never opened. Record the dataset with "
    "output_compress_columns=[]."
)


def explain_text(name: str, texts: Sequence[str], categories: Sequence[str]) -> str:
    """Return the predicate of a sentence about an unparsed cell, and the option that would read it.

    Args:
        name: The cell's column.
        texts: The column's distinct values if it is mostly text, and otherwise none.
        categories: The column's categories, if it has any.
    """
    if categories:
        return (
            f"is not one of its categories: {format_names(categories, MAX_SUGGESTED_CATEGORIES)}.{DROP_HINT}"
        )
    if texts and texts[0].startswith(_PACKED_PREFIX):
        return PACKED_EXPLANATION
    if not texts:
        return f"is not a finite number.{DROP_HINT}"
    if len(texts) > MAX_SUGGESTED_CATEGORIES or not all(
        len(text) < 40 and text.isprintable() for text in texts
    ):
        return "is not a finite number. If the column holds categories, list them with category (--category)."
    return (
        "is not a finite number. If the column holds categories, list them in the environment's order, as in "
        + format_category_option(name, texts)
    )
