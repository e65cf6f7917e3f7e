"""What every route shares: methods, and errors as JSON."""

from collections.abc import Callable

from django.conf import settings
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.db import Error, transaction
from django.http import HttpRequest, JsonResponse
from django.http.multipartparser import MultiPartParserError
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt

from django_durable import db, errors
from django_durable.db import faults

View = Callable[..., JsonResponse]

# The first that matches.
_ANSWERS: list[tuple[type[Exception], int, str]] = [
    (errors.PayloadTooLargeError, 413, "too_large"),
    (errors.PayloadError, 400, "invalid_payload"),
    (errors.RunNotFoundError, 404, "run_not_found"),
    (errors.WorkflowNotFoundError, 404, "workflow_not_found"),
    (errors.RunConflictError, 409, "run_conflict"),
    (errors.ConfigError, 400, "invalid_argument"),
    (PermissionDenied, 403, "forbidden"),
]


class Refusal(Exception):
    def __init__(self, status: int, code: str, detail: str) -> None:
        self.response = refusal(status, code, detail)


class SiteError(Exception):
    """Carries an error of the site's own code past the answers above, which would blame the sender and log nothing."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def refusal(status: int, code: str, detail: str, **more: object) -> JsonResponse:
    return JsonResponse({"error": code, "detail": detail, **more}, status=status)


def wrong_method(*allowed: str) -> JsonResponse:
    response = refusal(405, "method_not_allowed", f"Use {' or '.join(allowed)}.")
    response["Allow"] = ", ".join(allowed)
    return response


def without_atomic_requests(view: Callable[..., object]) -> None:
    """Each write is one transaction of its own. On SQLite, one that began with the session's read could not write."""
    for alias in settings.DATABASES:
        transaction.non_atomic_requests(using=alias)(view)


def route(**handlers: View) -> View:
    """One view from a handler for each method."""

    def view(request: HttpRequest, /, *args: str, **kwargs: str) -> JsonResponse:
        method = "GET" if request.method == "HEAD" else request.method
        if method not in handlers:
            return wrong_method(*handlers)
        try:
            faults.classify_errors(db.connection())
            return db.needs_tables(handlers[method])(request, *args, **kwargs)
        except Refusal as refused:
            return refused.response
        except SiteError as carrier:
            failure = carrier.error
        except (BadRequest, MultiPartParserError, SuspiciousOperation) as error:
            return refusal(400, "malformed_body", f"The request cannot be read: {error} Send application/json.")
        except (errors.DurableError, PermissionDenied) as error:
            for kind, status, code in _ANSWERS:
                if isinstance(error, kind):
                    return refusal(status, code, str(error))
            raise
        except Error as error:
            if not faults.blame_for(error):
                raise
            return refusal(503, "unavailable", "The database is unavailable. Send the request again.")
        raise failure

    without_atomic_requests(view)
    # `access.require` asks for a login and a CSRF token, and answers in JSON.
    vars(view)["login_required"] = False
    return csrf_exempt(never_cache(view))
