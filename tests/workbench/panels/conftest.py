import pytest

import workbench as wb


@pytest.fixture
def tuner(tmp_path):
    """Opens panels with a store of their own, and leaves none of them working."""
    panels = []

    def make(*targets, **options):
        panels.append(wb.tuner(*targets, **{"store": tmp_path / "store.jsonl", "peers": False} | options))
        return panels[-1]

    yield make
    for panel in panels:
        panel._close()
        panel.wait(120)
