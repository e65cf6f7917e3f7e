"""Every size limit. docs/reference/size-limits.md states the same figures."""

PAYLOAD_BYTES = 2 * 1024 * 1024
# With DURABLE["STORAGE"], a value over the first size goes to that storage, and may be as large as the second.
INLINE_VALUE_BYTES = 256 * 1024
STORED_VALUE_BYTES = 256 * 1024 * 1024
PAYLOAD_DEPTH = 100
NAME_LENGTH = 255
TENANT_LENGTH = 63
# A run's labels, and the length of a label's name.
LABELS = 20
LABEL_KEY_LENGTH = 63
# The subjects of one run, schedule, signal, broadcast or webhook.
SUBJECTS = 100
HISTORY_LENGTH = 50_000
HISTORY_BYTES = 128 * 1024 * 1024
# The same, with DURABLE["STORAGE"].
STORED_HISTORY_BYTES = 1024 * 1024 * 1024
DURATION_YEARS = 100
ERROR_LENGTH = 20_000
COMMENT_LENGTH = 10_000
QUORUM = 50
# Entries in an approval's `exclude`, and in each argument of `escalate()`.
APPROVERS = 1000
# The JSON size of what all middleware captures for one run.
CAPTURED_BYTES = 16_384
# The JSON size of what one attempt of a step may emit. A run's stream keeps this much of its newest output.
STREAM_BYTES = 16 * 1024 * 1024
# How long a live address lasts, and how many responses to such addresses an ASGI process keeps open.
LIVE_SECONDS = 3600
LIVE_READERS = 10_000
# The size of the value that a step saves as its progress.
PROGRESS_BYTES = 64 * 1024
BRANCHES = 1000
PRIORITY = 100
# Workers under one supervisor.
PROCESSES = 256
# The highest concurrency of a Limit, and the highest count in its rate.
LIMIT_COUNT = 100_000
# How many times in a row a step may raise RetryAfter without using an attempt.
POSTPONEMENTS = 100
RETRY_AFTER_DAYS = 366
# How far a signature's timestamp may be from now. The standardwebhooks package has the same figure.
SIGNATURE_SECONDS = 300
# The headers of one part of a multipart body. Django has the same limit.
PART_HEADER_BYTES = 1024
WAIT_SOURCES = 100
INTERVAL_MILLISECONDS = 100
SCHEDULE_INPUT_BYTES = 64 * 1024
# A worker fires this many run-time schedules between one claim and the next.
SCHEDULE_BATCH = 50
MAP_INPUTS = 100_000
MAP_RESULT_BYTES = 64 * 1024 * 1024
# How many of its latest bulk rewinds a run remembers, so that none of them rewinds the run twice.
BULK_REWINDS = 20
# How many rows the Overview page and stats() count before they estimate the rest: in total, and in each lane.
COUNTED = 2000
COUNTED_IN_LANE = 500
# How many runs they count in a group of failures.
COUNTED_IN_GROUP = 10_000
# How many errors they read for the groups' variants, if more than COUNTED runs need attention.
GROUPED = 500
# How many ended runs they read that no worker has added to the hourly counts.
CHARTED = 1000
# How many limit queues the Overview and stats() look at, and how many runs they count in each queue.
LIMIT_QUEUES_READ = 50
COUNTED_IN_LIMIT_QUEUE = 200
# How many of a worker's running passes are listed in the worker's row.
LISTED_PASSES = 100
# How many groups of failures the Overview shows.
SHOWN_GROUPS = 20
# How many variants of a group's message stats() and the group's page list.
SHOWN_VARIANTS = 50
# In a worker, workflow code that makes no durable call for this many seconds blocks its run.
WORKFLOW_CODE_SECONDS = 15
# A run whose worker dies this many times in a row, with no new checkpoint, is blocked.
CRASHES = 5
# A run is blocked after this many failed passes in a row with no new checkpoint. Workers still retry it.
FAILED_PASSES = 5
# For each step in a process, how many attempts may still be running in their threads after timing out.
ABANDONED_ATTEMPTS = 32
# Callbacks that are buffered on a webhook's token. Further ones are refused until a run takes some.
UNREAD_CALLBACKS = 10_000
# Missed occurrences of one schedule that are made up for after downtime.
MISSED_OCCURRENCES = 1000
# Dropped passes in a row after which a lost connection counts against the step, like any error of its own.
FREE_REPEATS = 10
# The length of a column's text, in a watched row, up to which a `wait_until` sees each saved value.
WATCHED_COLUMN_LENGTH = 8192
