# otel-opscope and its libraries, for an init container to copy into a pod: see docs/guides/kubernetes.md.
# The context is the repository's root. PYTHON must be the server's version.
ARG PYTHON=3.12
# Build it with: docker build -f collector/attach.Dockerfile --build-arg PYTHON=3.12 -t IMAGE .
# What it builds needs glibc, so the server's image cannot be Alpine.
FROM docker.io/library/python:${PYTHON}-bookworm AS build
COPY . /source
RUN pip install --no-cache-dir --target /packages /source
RUN echo /opscope > /packages/opscope.pth && chmod -R a+rX /packages

FROM docker.io/library/alpine:3.22
COPY --from=build /packages /packages
USER 10001
