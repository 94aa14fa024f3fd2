// The files benchmark on libuv: `libuv_files append|read PATH COUNT` prints its CPU time in nanoseconds.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <uv.h>

enum { CLIENTS = 32, RECORD = 128, BLOCK = 4096, BLOCKS = 16 * 1024 };

static uv_file file;
static long left;
static uv_fs_t requests[CLIENTS];
static char buffers[CLIENTS][BLOCK];

static void finish(uv_fs_t *request, ssize_t expected) {
    if (request->result != expected) abort();
    uv_fs_req_cleanup(request);
}

static void read_next(uv_fs_t *request);

static void on_read(uv_fs_t *request) {
    finish(request, BLOCK);
    read_next(request);
}

static void read_next(uv_fs_t *request) {
    if (left-- <= 0) return;
    uv_buf_t buffer = uv_buf_init(buffers[request - requests], BLOCK);
    uv_fs_read(uv_default_loop(), request, file, &buffer, 1, (int64_t)(rand() % BLOCKS) * BLOCK, on_read);
}

static void append_next(uv_fs_t *request);

static void on_synced(uv_fs_t *request) {
    finish(request, 0);
    append_next(request);
}

static void on_written(uv_fs_t *request) {
    finish(request, CLIENTS * RECORD);
    uv_fs_fdatasync(uv_default_loop(), request, file, on_synced);
}

// All clients' records go in one write and one sync.
static void append_next(uv_fs_t *request) {
    if (left <= 0) return;
    left -= CLIENTS;
    for (int client = 0; client < CLIENTS; client++) memset(buffers[0] + client * RECORD, 1, RECORD);
    uv_buf_t buffer = uv_buf_init(buffers[0], CLIENTS * RECORD);
    uv_fs_write(uv_default_loop(), request, file, &buffer, 1, -1, on_written);
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    clock_t start = clock();
    left = atol(arguments[3]);
    file = uv_fs_open(uv_default_loop(), requests, arguments[2], UV_FS_O_RDWR | UV_FS_O_APPEND, 0, NULL);
    uv_fs_req_cleanup(requests);
    if (strcmp(arguments[1], "append") == 0) {
        append_next(requests);
    } else {
        for (int client = 0; client < CLIENTS; client++) read_next(&requests[client]);
    }
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    printf("%lld\n", (long long)(clock() - start) * (1000000000 / CLOCKS_PER_SEC));
}
