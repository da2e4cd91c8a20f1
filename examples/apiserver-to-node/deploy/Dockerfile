# From the root of the repository:
#   docker build -f examples/apiserver-to-node/deploy/Dockerfile -t tunnelpool-egress:0.2.0 .
FROM node:22-slim AS build
WORKDIR /src
COPY package.json package-lock.json .npmrc tsconfig.json ./
COPY .ci/commonjs.js .ci/keeper.js .ci/
COPY src src
RUN npm ci --ignore-scripts && npm run build
COPY examples/apiserver-to-node/service examples/apiserver-to-node/service
WORKDIR /src/examples/apiserver-to-node/service
RUN npm ci --ignore-scripts && npm run build

FROM node:22-slim
COPY --from=build /src/examples/apiserver-to-node/service/dist/egress.mjs /egress.mjs
USER 1000:1000
ENTRYPOINT ["node", "/egress.mjs"]
