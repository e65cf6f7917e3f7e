import math
import time

from django.core.cache import cache
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

QUOTA, SECONDS = 100, 10


@csrf_exempt
@require_POST
def contacts(request: HttpRequest, tenant: int) -> HttpResponse:
    """The CRM's API. It counts each tenant's requests, and keeps nothing else."""
    window, elapsed = divmod(time.time(), SECONDS)
    counter = f"crm:{tenant}:{window}"
    cache.add(counter, 0)
    if cache.incr(counter) > QUOTA:
        return HttpResponse(status=429, headers={"Retry-After": math.ceil(SECONDS - elapsed)})
    email = request.POST.get("email", "")
    try:
        validate_email(email)
    except ValidationError:
        return JsonResponse({"error": f"{email!r} is not an e-mail address."}, status=422)
    return HttpResponse(status=201)
