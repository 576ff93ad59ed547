import pytest

import tpusim


@pytest.fixture
def tf():
    module = pytest.importorskip("tensorflow")
    module.config.set_soft_device_placement(False)
    yield module
    module.config.set_soft_device_placement(True)


@pytest.fixture
def simulator(tf):
    with tpusim.simulate_tensorflow("v3-8", precision="exact") as opened:
        yield opened


@pytest.fixture
def strategy(simulator):
    from support.strategy_programs import tpu_strategy

    return tpu_strategy()
