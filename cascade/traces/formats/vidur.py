"""The trace files of the Vidur simulator."""

from cascade.traces.formats.table import Table


class Vidur(Table):
    name = "vidur"
    own_names = {"arrival": "arrivedat", "input": "numprefilltokens", "output": "numdecodetokens"}
    time_unit = "s"
    hashes_may_cover_output = True
