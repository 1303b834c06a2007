"""Options that the examples share."""


def mesh_sizes(text: str) -> dict[str, int]:
    return {axis.strip(): int(size) for axis, size in (p.split("=") for p in text.split(","))}
