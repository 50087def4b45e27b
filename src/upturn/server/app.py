"""The routes, and what guards them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2
import prometheus_client
import pydantic
import pydantic_core
from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware

from upturn.core.errors import InputError
from upturn.corrector.corrector import Corrector
from upturn.engines.servers.client import ServerEngine
from upturn.server.completion import Completion, as_api_error
from upturn.server.formulas import Formulas, tree_of
from upturn.server.metrics import Metrics
from upturn.server.policy import REQUEST_TOKENS, Policy
from upturn.server.question_log import QuestionLog
from upturn.server.transport import Stream, check_size, read_body, unless_it_leaves
from upturn.server.upstream import Upstream
from upturn.server.wire import ApiError, ChatRequest, not_ours

MAX_BODY_BYTES = 2 * 2**20
MAX_PASSED_BYTES = 64 * 2**20  # images and audio
MAX_PARSED_VALUES = 2 * 2**20  # each takes many times its bytes, and holds up other requests
RETRY_AFTER_SECONDS = 2

_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("upturn.server", "assets"),
    autoescape=True,
)
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class Admission:
    """Counts choices from their arrival until their reply has been sent."""

    def __init__(self, most: int) -> None:
        self.most, self.in_flight = most, 0

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        if count > self.most:
            raise ApiError(400, "invalid_request", f"n is at most {self.most} here.", "n")
        if self.in_flight + count > self.most:
            raise ApiError(429, "overloaded", "Too many requests are in flight. Try again shortly.")
        self.in_flight += count
        try:
            yield
        finally:
            self.in_flight -= count


def create_app(
    corrector: Corrector,
    api_key: str | None = None,
    max_in_flight: int = 128,
    hosts: Sequence[str] = ("*",),
    holdout: float = 0,
    max_request_tokens: int = REQUEST_TOKENS,
    log_questions: Path | None = None,
) -> FastAPI:
    """`max_in_flight` bounds the choices that are running or queued. `hosts` are allowed names."""
    backend, admission = corrector.backend, Admission(max_in_flight)
    threads, metrics = ThreadPoolExecutor(max_in_flight), Metrics(lambda: admission.in_flight)
    model, policy = backend.reasoner.checkpoint.name, Policy(corrector, holdout, max_request_tokens)
    questions = QuestionLog(log_questions) if log_questions else None
    upstream = None
    if isinstance(backend.engine, ServerEngine):
        upstream = Upstream(backend.engine, model, backend.runtime.timeout)
    listing = {"id": model, "object": "model", "created": 0, "owned_by": "upturn"}

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(threads.shutdown)
        if questions:
            questions.close()
        if upstream:
            await upstream.close()

    async def authorized(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "invalid_api_key", "The API key is missing or wrong.")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.admission = admission
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    guarded = [Depends(authorized)]

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if error.status == 429 else None
        return JSONResponse(error.body, error.status, headers)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return await refuse(request, ApiError(error.status_code, "unknown_route", error.detail))

    @app.get("/", response_class=HTMLResponse)
    async def page() -> str:
        return _PAGES.get_template("page.html").render(
            model=model,
            strategy=corrector.name,
            threshold=backend.recipe.threshold,
            locked=bool(api_key),
            holdout=holdout,
        )

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "in_flight": admission.in_flight}

    @app.get("/metrics", dependencies=guarded)
    async def measurements() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/holdout", dependencies=guarded)
    async def proof() -> dict[str, Any]:
        return {"share": holdout, **metrics.proof.summary()}

    @app.post("/formulas", dependencies=guarded)
    async def formulas(request: Request) -> Response:
        try:
            wanted = Formulas.validate_json(await _json_body(request, MAX_BODY_BYTES))
        except pydantic.ValidationError:
            raise ApiError(400, "invalid_request", "Send a list of short formulas.") from None
        return JSONResponse(await asyncio.to_thread(lambda: list(map(tree_of, wanted))))

    @app.get("/v1/models", dependencies=guarded)
    async def all_models() -> dict[str, Any]:
        return {"object": "list", "data": [listing, *(upstream.other_models if upstream else ())]}

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> dict[str, Any]:
        return next((each for each in (await all_models())["data"] if each["id"] == name), listing)

    async def pass_on(request: Request, body: bytes, fields: Any, why: str) -> Response:
        assert upstream
        async with AsyncExitStack() as held:
            held.enter_context(admission.holding(1))
            reply = await unless_it_leaves(request, upstream.send(request, body, fields))
            held.push_async_callback(reply.aclose)
            metrics.passed.labels(reply.status_code).inc()
            content, headers = upstream.content_of(reply), upstream.headers_of(reply, why)
            return Stream(content, reply.status_code, headers, held.pop_all().aclose)

    async def answer(request: Request, asked: ChatRequest, held: AsyncExitStack) -> Response:
        started, loop = time.perf_counter(), asyncio.get_running_loop()
        held.enter_context(admission.holding(asked.n))
        try:
            completion = await asyncio.to_thread(Completion, policy, asked, loop)
        except InputError as error:
            raise as_api_error(error) from None
        held.callback(lambda: metrics.observe(completion, time.perf_counter() - started))
        held.callback(completion.abandon)
        completion.start(threads)
        # A later message of a conversation means little without the earlier ones.
        if questions and completion.treatment.group and asked.is_one_question:
            questions.add(completion.treatment.prompt.question)
        if not asked.stream:
            reply = await unless_it_leaves(request, completion.reply())
            metrics.requests.labels(200).inc()
            return JSONResponse(reply)
        if upstream:  # so that its refusal can still have its own status
            await unless_it_leaves(request, completion.begun())
        held.callback(lambda: metrics.requests.labels(completion.status).inc())
        return Stream(completion.stream(), 200, _STREAM_HEADERS, held.pop_all().aclose)

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def complete(request: Request) -> Response:
        try:
            body = await _json_body(request, MAX_PASSED_BYTES if upstream else MAX_BODY_BYTES)
            fields = _fields(body)
            name, why = next(not_ours(fields), ("", ""))
            if upstream and (why or upstream.serves_another(fields)):
                return await pass_on(request, body, fields, name or "model")
            if why:
                raise ApiError(400, "invalid_request", f"{why} without an upstream server.", name)
            check_size(len(body), MAX_BODY_BYTES)
            async with AsyncExitStack() as held:
                return await answer(request, ChatRequest.checked(body), held)
        except ApiError as error:
            metrics.requests.labels(error.status).inc()
            raise

    @app.api_route(
        "/v1/{route:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"], dependencies=guarded
    )
    async def other_route(request: Request) -> Response:
        if not upstream:
            raise ApiError(404, "unknown_route", "This route needs an upstream server.")
        # A page on another site can post a form here unasked.
        if request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
            raise ApiError(403, "invalid_request", "Other sites' pages may not use this server.")
        body = await read_body(request, MAX_PASSED_BYTES)
        return await pass_on(request, body, _fields(body), "route")

    return app


async def _json_body(request: Request, most_bytes: int) -> bytes:
    # A page on another site can post a form here unasked, but cannot post JSON.
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise ApiError(415, "invalid_request", "Send the body as application/json.")
    return await read_body(request, most_bytes)


def _fields(body: bytes) -> Any:
    """None if it is not JSON, or too much of it, which whoever reads it next will say."""
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_PARSED_VALUES:
        return None
    with suppress(ValueError):
        return pydantic_core.from_json(body)
    return None
