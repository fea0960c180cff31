// A sandbox backend for OpenClaw. The session agent:main:<episode> gets its tools done by the host, in that
// episode's sandbox; any other session gets an error. tools.py is the other side.
import { readFileSync } from "node:fs";
import { request } from "node:http";
import { posix } from "node:path";
import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";
import {
  buildRemoteCommand,
  createRemoteShellSandboxBackend,
  registerSandboxBackend,
} from "openclaw/plugin-sdk/sandbox";

const host = JSON.parse(process.env.HARNESS_GYM_HOST);
const relay = fileURLToPath(new URL("relay.py", import.meta.url));
const taskTools = JSON.parse(readFileSync(new URL("tools.json", import.meta.url)));

class Episode {
  constructor(sessionKey) {
    this.id = sessionKey.match(/^agent:main:(\w+)$/)?.[1];
    if (!this.id) throw new Error(`The session ${sessionKey} has no sandbox`);
    this.workdir = readFileSync(`${host.workdirs}/${this.id}`, "utf8");
  }

  route(operation) {
    return new URL(`${host.url}/episodes/${this.id}/${operation}`);
  }

  async ask(operation, fields, { data = "", signal } = {}) {
    const body = Buffer.concat([Buffer.from(`${JSON.stringify(fields)}\n`), Buffer.from(data)]);
    const response = await new Promise((resolve, reject) =>
      request(this.route(operation), { method: "POST", signal }, resolve).on("error", reject).end(body),
    );
    const answer = await buffer(response);
    if (response.statusCode === 200) return answer;
    const failure = JSON.parse(answer);
    throw Object.assign(new Error(failure.message ?? failure.error.message), { code: failure.code });
  }

  async run({ remoteCommand, stdin, allowFailure, signal }) {
    let frames = await this.ask("run", { command: remoteCommand, env: {} }, { data: stdin, signal });
    const output = { 1: [], 2: [] };
    while (frames[0] !== 0) {
      const end = 5 + frames.readUInt32BE(1);
      output[frames[0]].push(frames.subarray(5, end));
      frames = frames.subarray(end);
    }
    const result = { code: frames.readUInt32BE(1), stdout: Buffer.concat(output[1]), stderr: Buffer.concat(output[2]) };
    if (result.code === 0 || allowFailure) return result;
    throw Object.assign(new Error(result.stderr.toString().trim() || `Exit code ${result.code}`), result);
  }

  shell() {
    return {
      runCommand: (command) => this.run(command),
      // The gateway's own PATH and HOME mean nothing in the episode's sandbox.
      prepareExec: async ({ remoteCommand, env: { PATH, HOME, ...env } }) => {
        const fields = JSON.stringify({ command: `exec ${remoteCommand}`, env });
        const { port, pathname } = this.route("run");
        const argv = [host.python, "-I", "-S", relay, port, pathname, fields];
        return { argv, env: {}, cleanup: async () => {} };
      },
      uploadDirectory: async () => {
        throw new Error("Nothing is copied from the gateway into an episode's sandbox");
      },
      dispose: async () => {},
    };
  }

  // OpenClaw's own bridge starts Python for each operation, to check paths. Here the sandbox is the boundary.
  files(gatewayRoot) {
    const locate = ({ filePath, cwd }) => {
      const inside = cwd === undefined || cwd === gatewayRoot ? this.workdir : cwd;
      const path = posix.resolve(inside, filePath);
      const underGateway = `${path}/`.startsWith(`${gatewayRoot}/`) && !`${path}/`.startsWith(`${this.workdir}/`);
      return underGateway ? this.workdir + path.slice(gatewayRoot.length) : path;
    };
    const exec = async ({ signal }, ...argv) => {
      await this.run({ remoteCommand: buildRemoteCommand(argv), signal });
    };
    const stat = (file) =>
      this.ask("stat", { path: locate(file) }, file).then(JSON.parse, (error) => {
        if (error.code === "ENOENT" || error.code === "ENOTDIR") return null;
        throw error;
      });
    const writeFile = async (file) => {
      await this.ask("write", { path: locate(file) }, file);
    };
    return {
      pathMappings: [{ hostRoot: gatewayRoot, containerRoot: this.workdir }],
      // This undocumented key names OpenClaw's lock on a file, which all sessions would otherwise share.
      [Symbol.for("openclaw.sandboxFileIdentity")]: async (file) => `/${this.id}${locate(file)}`,
      resolvePath: (file) => ({ containerPath: locate(file), relativePath: posix.relative(this.workdir, locate(file)) }),
      stat,
      writeFile,
      readFile: async (file) => {
        const data = await this.ask("read", { path: locate(file) }, file);
        if (data.length > (file.maxBytes ?? Infinity)) throw new Error(`The file exceeds ${file.maxBytes} bytes`);
        return data;
      },
      createFileExclusive: async (file) => {
        if (await stat({ ...file, data: "" })) return "exists";
        await writeFile(file);
        return "created";
      },
      mkdirp: (folder) => exec(folder, "mkdir", "-p", "--", locate(folder)),
      remove: (file) =>
        exec(file, "rm", ...(file.recursive ? ["-r"] : []), ...(file.force === false ? [] : ["-f"]), "--", locate(file)),
      rename: (move) =>
        exec(move, "mv", "-T", "--", ...[move.from, move.to].map((filePath) => locate({ filePath, cwd: move.cwd }))),
    };
  }
}

async function createBackend(params) {
  const episode = new Episode(params.sessionKey);
  const backend = await createRemoteShellSandboxBackend(params, {
    preprovisionedWorkdir: { runtimeId: episode.id, remoteWorkspaceDir: episode.workdir },
    createSession: async () => episode.shell(),
  });
  return { ...backend, createFsBridge: () => episode.files(params.workspaceDir) };
}

function taskTool(name, { name: bareName, description, parameters }, sessionKey) {
  const execute = async (_, input, signal) => {
    const answer = await new Episode(sessionKey).ask("use", { name: bareName, arguments: input }, { signal });
    const { text, isError } = JSON.parse(answer);
    return { content: [{ type: "text", text }], details: isError ? { status: "error" } : {} };
  };
  return { name, label: name, description, parameters, execute };
}

export default {
  id: "harness-gym",
  name: "harness-gym",
  register(api) {
    for (const [name, tool] of Object.entries(taskTools)) {
      api.registerTool(({ sessionKey }) => taskTool(name, tool, sessionKey), { name });
    }
    registerSandboxBackend("harness-gym", {
      factory: createBackend,
      resolveWorkdir: ({ sessionKey }) => new Episode(sessionKey).workdir,
      manager: {
        describeRuntime: async () => ({ running: false, configLabelMatch: true }),
        removeRuntime: async () => {},
      },
    });
  },
};
