"""Integrity checks of a bank's file and of the consistency between its tables."""

from jaxmem.errors import InputError
from jaxmem.memory import schema
from jaxmem.memory.bank import Bank

# Maps an error description to a query for the SIDs that have the error. Each query is one statement and so reads a
# consistent state, which allows checking a bank that is in use.
INTEGRITY_QUERIES = {
    "has a gap in its history": """SELECT address FROM revisions GROUP BY address
        HAVING min(version) != 1 OR max(version) != count(*)""",
    "does not hold its latest text": """SELECT address
        FROM (SELECT address, max(version) AS latest, text FROM revisions GROUP BY address)
        LEFT JOIN entries USING (address) WHERE coalesce(version, 0) != latest * (text != '')""",
    "has no history": """SELECT address FROM entries UNION SELECT address FROM sources
        EXCEPT SELECT address FROM revisions""",
    "lacks a version that the journal names": """SELECT address, version FROM reads
        UNION SELECT address, version FROM episodes WHERE version IS NOT NULL
        UNION SELECT address, version FROM reverts UNION SELECT address, restored FROM reverts
        EXCEPT SELECT address, version FROM revisions""",
    "is named by an episode that is missing": """SELECT address
        FROM (SELECT address, episode FROM reads UNION SELECT address, episode FROM reverts)
        WHERE episode NOT IN (SELECT id FROM episodes)""",
}


def check_integrity(bank: Bank, display_name: object = None) -> None:
    """Read the whole file and raise InputError if it is damaged. `display_name` replaces its path in errors."""
    database, error_prefix = bank.database, f"{display_name or bank.path} is damaged"
    database.verify_contents(display_name or bank.path)
    if database.execute_sql("SELECT 1 FROM revisions WHERE address < 0 OR address >= ? LIMIT 1", bank.space.num_sids):
        raise InputError(f"{error_prefix}: it has a SID index that is out of range")
    for description, query in INTEGRITY_QUERIES.items():
        if rows := database.execute_sql(f"{query} LIMIT 1"):
            sid = bank.space.spell(schema.flat_index_to_codes(bank.space, rows[0][0]))
            raise InputError(f"{error_prefix}: {sid} {description}")
    if database.execute_sql("SELECT 1 FROM bank WHERE revision != (SELECT count(time) FROM revisions)"):
        raise InputError(f"{error_prefix}: its revision counter differs from its history")
