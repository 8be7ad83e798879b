import tyro

from .ablations import ablations, drift
from .continual import continual
from .lossy import bounds, lossy, paper
from .million import million
from .peers import peers
from .plots import pictures, progressive_pictures
from .progressive import progressive, progressive_probes
from .progressive_speed import progressive_speed
from .report import report

if __name__ == "__main__":
    commands = (peers, million, lossy, bounds, paper, ablations, drift, continual, pictures, report)
    codec_commands = (progressive, progressive_probes, progressive_speed, progressive_pictures)
    tyro.extras.subcommand_cli_from_dict({command.__name__: command for command in (*commands, *codec_commands)})
