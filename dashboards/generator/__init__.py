"""Generates the dashboards' JSON. Needs Python 3.11 and grafana-foundation-sdk 0.0.21."""

from dashboards.generator import actor, fleet, node
from dashboards.generator.page import to_json


def files() -> dict[str, str]:
    """File name -> text."""
    return {
        "fleet.json": to_json(fleet.build()),
        "node.json": to_json(node.build()),
        "actor.json": to_json(actor.build()),
    }
