"""The distinct values of a column, found by hopping along its index. DISTINCT would read every row."""

from django_durable.db.dialects import Statement


def distinct_values(table: str, column: str, where: str = "true") -> Statement:
    least = f"SELECT min({column}) FROM {table} WHERE {where}"
    return Statement(
        lambda sql: (
            f"""
            SELECT value FROM (
                WITH RECURSIVE hops(value) AS (
                    {least} UNION ALL
                    SELECT ({least} AND {column} > hops.value) FROM hops WHERE hops.value IS NOT NULL)
                SELECT value FROM hops) found
            WHERE value IS NOT NULL"""
        )
    )
