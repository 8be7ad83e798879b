import tyro

from .continual import continual
from .dataset import dataset
from .deadlines import deadlines
from .estimates import estimates
from .interfaces import interfaces
from .lidar import lidar
from .lossy import bounds, lossy_speed
from .million import million
from .peers import peers
from .plots import pictures, progressive_pictures
from .prioritized import prioritized
from .progressive import progressive, progressive_probes
from .progressive_speed import progressive_speed
from .rendered import rendered
from .report import report
from .scale import scale
from .soak import soak
from .startup import startup
from .video import video
from .wide import wide
from .wire import intake, weight_bytes, wire

if __name__ == "__main__":
    commands = (
        *(peers, million, wide, rendered, scale, startup, soak, prioritized, interfaces, dataset, estimates),
        *(bounds, lossy_speed, video, continual, lidar, pictures),
        *(progressive, progressive_probes, progressive_speed, progressive_pictures),
        *(wire, deadlines, intake, weight_bytes, report),
    )
    tyro.extras.subcommand_cli_from_dict({command.__name__: command for command in commands})
