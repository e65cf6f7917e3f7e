"""Why a run is not running, where a limit is the reason."""

from collections.abc import Sequence

from django.utils.translation import gettext as _

from django_durable import instants
from django_durable.db.dialects import to_json
from django_durable.definition import limit
from django_durable.definition.limit import LimitConfig
from django_durable.features.limits import admission_sql
from django_durable.presentation.formatting import When, length_of, number


def waits_for_limits(run_ids: Sequence[str], now: int, when: When) -> dict[str, str]:
    """For each of the runs that waits in a line, a phrase to follow "Waits for", about its first turn. One query."""
    phrases = {}
    for run_id, name, key, *figures, held, counted, paused_until, ahead in admission_sql.standing(ids=to_json(run_ids)):
        terms = limit.defined.get(name) or LimitConfig(*figures)
        facts = _reasons(terms, held, counted)
        if paused_until:
            facts.insert(0, _("paused until %(when)s") % {"when": when(instants.to_datetime(paused_until), now)})
        count = _("%(count)s or more ahead") if ahead >= admission_sql.MOST_COUNTED else _("%(count)s ahead")
        facts.append(count % {"count": number(ahead)} if ahead else _("next in line"))
        form = _("limit %(name)s, key %(key)s: %(facts)s") if key else _("limit %(name)s: %(facts)s")
        phrases[run_id] = form % {"name": name, "key": key, "facts": ", ".join(facts)}
    return phrases


def _reasons(terms: LimitConfig, held: int, counted: int) -> list[str]:
    reasons = []
    if terms.concurrency:
        reasons.append(_("%(used)s of %(most)s in use") % {"used": number(held), "most": number(terms.concurrency)})
    if terms.rate and (counted >= terms.rate or not reasons):
        words = {"used": number(counted), "most": number(terms.rate), "period": length_of(terms.period or 0)}
        reasons.append(_("%(used)s of %(most)s started in the last %(period)s") % words)
    return reasons
