from typing import Annotated, Any

import typer

from isoflop.display import to_json


def option(metavar: str, help: str, panel: str | None = None) -> Any:
    """Numbers arrive as text, so that 7B and 40% can be typed and every mistake gets the same kind of message."""
    return typer.Option(metavar=metavar, help=help, rich_help_panel=panel)


Params = Annotated[str | None, option("N", "Parameters, such as 7B; of a mixture of experts, the active ones.")]
Tokens = Annotated[str | None, option("D", "Training tokens, such as 1.4T.")]
ParamsTotal = Annotated[str | None, option("N", "All parameters of a mixture of experts.")]
Flops = Annotated[str | None, option("C", "A budget in FLOPs, such as 1e24.")]
Days = Annotated[str | None, option("T", "A budget of this many days on --gpus, or of a time such as 36h.")]
Dollars = Annotated[str | None, option("X", "A budget of this much money at --price.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Gpu = Annotated[str | None, option("NAME", "h100 (the default), h200, b200, a100, l40s, rtx4090, ...", "Hardware")]
Gpus = Annotated[str | None, option("K", "How many GPUs; 1 by default.", "Hardware")]
Mfu = Annotated[str | None, option("F", "The share of the dense bf16 peak in use; 0.4 by default.", "Hardware")]
Rate = Annotated[str | None, option("R", "One GPU's sustained FLOP/s, in place of --mfu.", "Hardware")]
Lost = Annotated[str | None, option("F", "The share of time lost to restarts; 0 by default.", "Hardware")]
Price = Annotated[str | None, option("P", "Dollars a GPU-hour.", "Hardware")]


def command(
    params: Params = None,
    tokens: Tokens = None,
    model: Annotated[str | None, option("NAME", "A well-known run, such as llama3-405b.")] = None,
    flops: Flops = None,
    days: Days = None,
    dollars: Dollars = None,
    params_total: ParamsTotal = None,
    deadline: Annotated[
        str | None, option("T", "Use as many GPUs as finish in this many days, or in 36h, say.")
    ] = None,
    gpu: Gpu = None,
    gpus: Gpus = None,
    mfu: Mfu = None,
    rate: Rate = None,
    lost: Lost = None,
    price: Price = None,
    watts: Annotated[str | None, option("W", "One GPU's power; by default its limit.", "Hardware")] = None,
    power_overhead: Annotated[str | None, option("F", "All power over the GPUs'; 1.5 by default.", "Hardware")] = None,
    as_json: AsJson = False,
) -> None:
    """Turn FLOPs into days, GPU-hours, dollars, energy and memory, and back.

    Example: isoflop cost --params 405B --tokens 15.6T --gpu h100 --gpus 16384 --mfu 0.4 --price 2.5
    """
    from isoflop.advice.cost import cost

    result = cost(
        params,
        tokens,
        model=model,
        flops=flops,
        days=days,
        dollars=dollars,
        params_total=params_total,
        deadline=deadline,
        gpu=gpu,
        gpus=gpus,
        mfu=mfu,
        rate=rate,
        lost=lost,
        price=price,
        watts=watts,
        power_overhead=power_overhead,
    )
    print(to_json(result) if as_json else result)
