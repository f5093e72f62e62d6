"""The options that choose a model and how it runs."""

import argparse
from typing import Any

from tripet.checkpoint.hub import DEFAULT_MODEL
from tripet.numerics.precisions import PRECISION_NAMES
from tripet.numerics.strategy import STRATEGIES


def add_model_options(parser: argparse.ArgumentParser, default_model: str | None = DEFAULT_MODEL) -> None:
    """All but `--precision`, which some commands take as a list."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model",
        default=default_model,
        help="a checkpoint file, a published name, or demo" + (" (default: %(default)s)" if default_model else ""),
    )
    group.add_argument("--model-version", metavar="X.Y.Z", help="of a published model (default: the newest)")
    group.add_argument("--variant", help="which of several energy heads, such as pbe0 or energy/pbe0")
    group.add_argument("--dispersion", metavar="FUNCTIONAL", help="add D3(BJ) for r2scan, pbe or another functional")
    group.add_argument("--dispersion-reach", type=float, metavar="Å", help="where D3's pairs end (default: 31.75)")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    group.add_argument(
        "--strategy", choices=STRATEGIES, help="split every product, or those it speeds up (default: by precision)"
    )
    group.add_argument(
        "--no-fused", dest="fused", action="store_false", help="run plain torch in place of the kernels (fp32 or fp64)"
    )
    group.add_argument("--memory-budget", type=float, metavar="GIB", help="a limit (default: by what is free)")


def add_precision_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", default="auto", choices=PRECISION_NAMES, help="(default: %(default)s)")


def model_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `tripet.load` and `PETCalculator`, all but `precision`."""
    return {
        "model": arguments.model,
        "version": arguments.model_version,
        "variants": {"energy": arguments.variant},
        "dispersion": arguments.dispersion,
        "dispersion_reach": arguments.dispersion_reach,
        "device": arguments.device,
        "strategy": arguments.strategy,
        "memory_budget": arguments.memory_budget,
    } | ({} if arguments.fused else {"fused": False})
