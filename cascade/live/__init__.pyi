from .calibration import calibrate as calibrate
from .decisions import load_decisions as load_decisions
from .hook.connector import CascadeConnector as CascadeConnector
from .hook.scheduler import CascadeScheduler as CascadeScheduler
from .launching import serve as serve
from .replaying import replay as replay
