"""Records and their totals, against plain sums in Python."""

import asyncio
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import get_args

import pytest

from serve_app.accounting.retention import delete_expired
from serve_app.accounting.store.usage_reads import Group, Selection, read_totals
from serve_app.accounting.usage import Usage
from serve_app.config.price import Price
from tests.resources import ROOT
from tests.store.records import ALWAYS, NEW_YEAR, plain_totals, random_usage, store, stored, usage


def totals(database, selection):
    with database.transaction(write=False, timeout_s=60) as connection:
        return read_totals(connection, selection, limit=10_000)


def test_writers_that_race_with_the_same_requests_leave_each_once_at_its_highest_rank(database):
    rng = random.Random(0)
    offered = list(
        {(u.request_id, u.rank): u for u in (random_usage(rng, f"r{n % 60}") for n in range(200))}.values()
    )
    batches = [rng.sample(offered, 25) for _ in range(24)]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: store(database, *batch), batches))

    standing = {
        each.request_id: each for each in sorted((u for b in batches for u in b), key=lambda u: u.rank)
    }
    assert stored(database) == standing
    for groups in (("tenant", "model", "key", "day"), ("user",), ("user", "day")):  # one for each table
        selection = Selection(*ALWAYS, groups)
        assert set(totals(database, selection)) == plain_totals(standing.values(), selection)


def test_of_two_records_of_one_rank_the_first_stands(database):
    store(database, usage(output_tokens=1))
    (change,) = store(database, usage(output_tokens=2))
    assert not change.stands
    assert stored(database)["r"].output_tokens == 1


def test_any_report_equals_the_sum_of_its_records(database):
    rng = random.Random(1)
    usages = [random_usage(rng, f"r{n}") for n in range(400)]
    store(database, *usages)

    def moment():
        day = NEW_YEAR + timedelta(days=rng.choice([-61, -31, 0, 31, 59, rng.randint(-41, 41)]))
        return rng.choice([day, day, day + timedelta(hours=rng.randrange(24)), rng.choice(usages).time])

    for _ in range(120):
        start, end = sorted([moment(), moment()])
        end = rng.choice([end, end, end, start + timedelta(hours=rng.randrange(30))])
        groups = tuple(rng.sample(get_args(Group), rng.randrange(4)))
        selection = Selection(
            start, end, groups, rng.choice([None, "acme"]), rng.choice([None, None, "chat"])
        )
        found = totals(database, selection)
        assert len(found) == len(set(found))
        assert set(found) == plain_totals(usages, selection), selection


def test_old_records_are_deleted_and_their_totals_stay(database, monkeypatch):
    monkeypatch.setattr("serve_app.accounting.store.usage_writes.MAX_BATCH", 2)
    monkeypatch.setattr("serve_app.accounting.retention._PAUSE_S", 0)
    now = datetime.now(UTC)
    store(database, *(usage(f"r{days}", time=now - timedelta(days=days, hours=1)) for days in range(28, 35)))

    asyncio.run(delete_expired(database, 30))

    assert sorted(stored(database)) == ["r28", "r29"]
    assert [total.requests for total in totals(database, Selection(*ALWAYS))] == [7]


def test_costs_that_floats_would_round_add_up_exactly(database):
    price = Price.model_validate("prompt=0.1,output=0.000001")
    cost = price.cost(prompt=3, cached=1, output=1)
    store(database, *(usage(f"r{n}", cost=cost) for n in range(10)), usage("big", cost=Decimal(10**9)))
    assert totals(database, Selection(*ALWAYS))[0].cost == Decimal("1000000000.000004000010")


def test_a_record_reads_back_as_it_was_written():
    record = replace(random_usage(random.Random(2), "r"), client_request_id="mine", duration_s=1.5)
    assert Usage.from_record(json.loads(record.to_json())) == record


@pytest.mark.parametrize("line", (ROOT / "tests/release/25ee890/usage.jsonl").read_text().splitlines())
def test_a_record_of_the_first_release_still_opens(line):
    record = json.loads(line)["pinned"]
    assert record.items() <= json.loads(Usage.from_record(record).to_json()).items()
