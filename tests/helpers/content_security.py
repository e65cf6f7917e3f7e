"""Every page is served under a policy that allows no inline style or script, and nothing from elsewhere."""


def strict(get_response):
    def middleware(request):
        response = get_response(request)
        response["Content-Security-Policy"] = "default-src 'self'"
        return response

    return middleware
