"""Every size limit. docs/reference.md states the same figures."""

PAYLOAD_BYTES = 2 * 1024 * 1024
PAYLOAD_DEPTH = 100
NAME_LENGTH = 255
HISTORY_LENGTH = 50_000
HISTORY_BYTES = 128 * 1024 * 1024
DURATION_YEARS = 100
ERROR_LENGTH = 20_000
COMMENT_LENGTH = 10_000
QUORUM = 50
# In an approval's `exclude`, and in each argument of `escalate()`.
APPROVERS = 1000
# What all middleware captures for one run, as JSON.
CAPTURED_BYTES = 16_384
# What one attempt of a step may emit, as JSON, and how much of its newest a run's stream keeps.
STREAM_BYTES = 16 * 1024 * 1024
# How long a live address lasts, and how many responses to such addresses an ASGI process keeps open.
LIVE_SECONDS = 3600
LIVE_READERS = 10_000
BRANCHES = 1000
PRIORITY = 100
# Workers under one supervisor.
PROCESSES = 256
# Of a Limit: its concurrency, and the count of its rate.
LIMIT_COUNT = 100_000
# How often in a row a step may raise RetryAfter without using an attempt.
POSTPONEMENTS = 100
RETRY_AFTER_DAYS = 366
# How far a signature's timestamp may be from now. The standardwebhooks package has the same figure.
SIGNATURE_SECONDS = 300
# Of one part of a multipart body, as in Django.
PART_HEADER_BYTES = 1024
WAIT_SOURCES = 100
INTERVAL_MILLISECONDS = 100
SCHEDULE_INPUT_BYTES = 64 * 1024
# A worker fires this many run-time schedules between one claim and the next.
SCHEDULE_BATCH = 50
MAP_INPUTS = 100_000
MAP_RESULT_BYTES = 64 * 1024 * 1024
# The latest that a run remembers, so that none of them rewinds it twice.
BULK_REWINDS = 20
# The Overview and stats(): rows that are counted before the rest is estimated, and then those of each lane.
COUNTED = 2000
COUNTED_IN_LANE = 500
# Failures that they read to make groups, and endings that no worker has tallied.
GROUPED = 250
CHARTED = 1000
# Keys of limits that they look at, and the runs that they count in the line of each.
LINES_READ = 50
COUNTED_IN_LINE = 200
# Of one worker's passes in flight, those that its row names.
LISTED_PASSES = 100
SHOWN_GROUPS = 20
# A run whose worker dies this many times in a row, with no new checkpoint, is blocked.
CRASHES = 5
# A run whose passes are put back this many times in a row, with no new checkpoint, is blocked. It is still tried.
FAILED_PASSES = 5
# In one process, of one step: attempts that overran their timeout, and whose threads have not ended.
ABANDONED_ATTEMPTS = 32
