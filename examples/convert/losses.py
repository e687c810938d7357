"""What the destination cannot hold is refused by name, unless --allow-loss names it."""

from .errors import require
from .options import Options


def require_allowed(losses: dict[str, str], destination: str, options: Options) -> list[str]:
    """`losses` describes each thing under its name for the flag. Returns lines for the report."""
    refused = [what for name, what in losses.items() if name not in options.allow_loss]
    advice = f"To go on without, pass --allow-loss {','.join(losses)}"
    require(not refused, f"{destination} cannot hold {'; '.join(refused)}. {advice}")
    return [f"Lost, as allowed: {what}" for what in losses.values()]
