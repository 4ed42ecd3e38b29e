"""BurstGPT, whose `Log Type` serves as the class."""

from cascade.traces.formats.table import Table


class BurstGpt(Table):
    name = "burstgpt"
    own_names = {
        "arrival": "timestamp",
        "input": "requesttokens",
        "output": "responsetokens",
        "class": "logtype",
        "latency": "elapsedtime",
    }
    mixes_models = True
    time_unit = "s"
