"""Markdown tables on standard output."""

from collections.abc import Sequence


def print_header(title: str, column_names: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(*column_names)
    print("|" + "---|" * len(column_names))


def print_row(*values: object) -> None:
    print("| " + " | ".join(map(_format_value, values)) + " |", flush=True)


def format_ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.1f}×"


def _format_value(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
