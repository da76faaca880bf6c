FROM nginxinc/nginx-unprivileged:1.28.0-alpine

COPY server/nginx.conf /app/
USER 101:101
ENTRYPOINT []
CMD ["nginx", "-e", "stderr", "-c", "/app/nginx.conf"]
