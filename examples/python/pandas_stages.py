"""Finds each shop's best customer in some CSV files of sales, in four stages.

python pandas_stages.py FILE...

The files have the columns shop, customer, price and quantity. A Future as an argument stands for
its value, so the stages form a graph, and only the last table comes to this process.
"""

import sys
from pathlib import Path

import pandas

import towline

PARTITIONS = 4


def load(path: Path) -> pandas.DataFrame:
    sales = pandas.read_csv(path, dtype={"shop": str, "customer": str}).dropna()
    return sales.assign(revenue=sales["price"] * sales["quantity"])


def partition(sales: pandas.DataFrame, number: int) -> pandas.DataFrame:
    """Sums up one file's sales in some of the shops. A shop is always in the same partition."""
    places = pandas.util.hash_pandas_object(sales["shop"], index=False) % PARTITIONS
    return sales[places == number].groupby(["shop", "customer"], as_index=False)["revenue"].sum()


def best_customers(parts: list[pandas.DataFrame]) -> pandas.DataFrame:
    totals = pandas.concat(parts).groupby(["shop", "customer"], as_index=False)["revenue"].sum()
    return totals.sort_values("revenue", kind="stable").drop_duplicates("shop", keep="last")


def report(tables: list[pandas.DataFrame]) -> pandas.DataFrame:
    return pandas.concat(tables).sort_values("shop")


if len(sys.argv) < 2:
    sys.exit(__doc__)
with towline.Executor() as pool:
    stage = pool.options(fetch=False).submit  # Large tables stay where they are made.
    files = [stage(load, Path(name)) for name in sys.argv[1:]]
    tables = [
        stage(best_customers, [stage(partition, sales, number) for sales in files])
        for number in range(PARTITIONS)
    ]
    del files  # A table is dropped once its Future is, and the calls that need it have ended.
    pool.submit(report, tables).result().to_csv(sys.stdout, index=False, float_format="%.2f")
