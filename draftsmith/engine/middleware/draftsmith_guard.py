"""Middleware for a vLLM server on a network. vLLM's own key guards only some paths, and not /invocations, for one.

It has this folder to itself, so that vLLM can import it in an environment without draftsmith.
"""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any


async def require_key(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    from starlette.responses import JSONResponse  # only vLLM's environment has it

    expected = f"Bearer {os.environ['VLLM_API_KEY']}"
    if not hmac.compare_digest(request.headers.get("authorization", "").encode(), expected.encode()):
        return JSONResponse({"error": "Unauthorized"}, status_code=401)
    return await call_next(request)
