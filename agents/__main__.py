import logging

import torch
import tyro

from .bandwidth import bandwidth
from .commands import actor, learner, train
from .curves import curves


def main(arguments: list[str] | None = None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("compressed_replay").setLevel(logging.INFO)
    if not torch.cuda.is_available():
        torch.set_num_threads(1)  # The small network gains nothing from more, and runs can share a machine.
    commands = {command.__name__: command for command in (train, learner, actor, curves, bandwidth)}
    try:
        tyro.extras.subcommand_cli_from_dict(commands, args=arguments, prog="python -m agents")
    except (ValueError, TypeError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. The same command resumes from the last checkpoint.") from None


if __name__ == "__main__":
    main()
