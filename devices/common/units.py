"""Quantities as people read them."""


def format_bytes(nbytes: int, decimals: int = 1) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 5)
    return f"{nbytes / 1024**power:.{decimals}f} {' KMGTP'[power]}iB" if power else f"{nbytes} B"
