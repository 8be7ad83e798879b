import tyro

from .million import million
from .peers import peers

if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"peers": peers, "million": million})
