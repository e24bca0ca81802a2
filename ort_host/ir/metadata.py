"""The description that comes with a model."""

from ort_host._process.records import Record


class ModelMetadata(Record):
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
