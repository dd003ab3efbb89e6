from typing import get_args

from disagg.engine.flags import RouteName
from tests.option_tables import PAGE, with_fresh_tables
from transceiver import Route


def test_the_tables_of_options_are_fresh():
    page = PAGE.read_text()
    assert page == with_fresh_tables(page), "run `make docs`"


def test_a_stale_table_is_noticed():
    stale = PAGE.read_text().replace("| `--block-size` | `16` |", "| `--block-size` | `8` |")
    assert stale != with_fresh_tables(stale)


def test_the_flag_offers_the_routes_that_the_transceiver_has():
    assert tuple(RouteName) == get_args(Route)
