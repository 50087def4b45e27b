FROM python:3.12-slim
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir /source && useradd --create-home upturn && install -d -o upturn /cache
USER upturn
ENV UPTURN_CACHE=/cache
EXPOSE 8000
ENTRYPOINT ["upturn", "serve", "--host", "0.0.0.0"]
