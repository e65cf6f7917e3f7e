"""Finds the distinct values of a column with a skip scan of its index. DISTINCT would read every row."""

from django_durable.db.dialects import Statement


def distinct_values(table: str, column: str, where: str = "true") -> Statement:
    """Return a statement that selects the column's distinct non-null values among the rows that match `where`."""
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
