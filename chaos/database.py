"""Plain SQL on the campaign's database, with no Django and no engine in between."""

import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psycopg

ERRORS = (sqlite3.OperationalError, psycopg.OperationalError)


def query(url: str, sql: str) -> list[SimpleNamespace]:
    sqlite = url.startswith("sqlite:///")
    connection = sqlite3.connect(url.removeprefix("sqlite:///")) if sqlite else psycopg.connect(url, autocommit=True)
    with closing(connection):
        cursor = connection.execute(sql)
        names = [column[0] for column in cursor.description]
        return [SimpleNamespace(**dict(zip(names, row, strict=True))) for row in cursor.fetchall()]
