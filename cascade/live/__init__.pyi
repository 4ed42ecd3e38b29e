from .client.calibration import calibrate as calibrate
from .client.replaying import replay as replay
from .decisions import load_decisions as load_decisions
from .hook.connector import CascadeConnector as CascadeConnector
from .hook.scheduler import CascadeScheduler as CascadeScheduler
from .launching import serve as serve
