# From the repository's root: docker build -f config/Dockerfile -t sayso .
FROM python:3.13-slim AS build
RUN pip install --no-cache-dir "uv>=0.9,<1"
WORKDIR /src
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY sayso sayso
# Any of the extras in docs/deploying.md, with spaces between them.
ARG EXTRAS="documents matrix otel sso"
RUN set --; for extra in $EXTRAS; do set -- "$@" --extra "$extra"; done; \
    UV_PROJECT_ENVIRONMENT=/opt/sayso \
    uv sync --locked --no-dev --no-editable --no-cache --compile-bytecode "$@"

FROM python:3.13-slim
# Commands are confined by Landlock and seccomp, since bubblewrap cannot work in a container.
# Add here the programs that the agent's commands and your MCP servers need.
RUN apt-get update \
    && apt-get install -y --no-install-recommends git libseccomp2 tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --no-create-home sayso \
    && install -d -o sayso -g sayso -m 0700 /data \
    && install -d /etc/sayso
COPY --from=build /opt/sayso /opt/sayso
ENV PATH=/opt/sayso/bin:$PATH SAYSO_DATA_DIR=/data SAYSO_HOST=0.0.0.0
USER 10001
# A sayso.toml that is mounted here is read by every command.
WORKDIR /etc/sayso
VOLUME /data
EXPOSE 18088
# Not /readyz: a restart does not mend a chat platform that is down.
HEALTHCHECK --start-period=2m CMD ["python", "-c", \
    "from http.client import HTTPConnection as C; c = C('127.0.0.1', 18088); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tini", "--", "sayso"]
CMD ["serve"]
