"""Azure's LLM inference traces of 2023 and 2024, whose arrivals are dates."""

from cascade.traces.formats.table import Table


class Azure(Table):
    name = "azure"
    own_names = {"arrival": "timestamp", "input": "contexttokens", "output": "generatedtokens"}
