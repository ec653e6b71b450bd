// The program of every run of the soak. It leaves evidence that owes nothing to runward.
//
//   witness DIRECTORY TOKEN exit|nap|leave|tree|stubborn|bystander NUMBER
//
// It notes its start in DIRECTORY/witness, and its whole tree holds a lock on byte TOKEN of
// DIRECTORY/alive, which the kernel lifts when the last of them is gone.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LIFETIME_S = 20 };
static int evidence;
static long token;

static void note(const char *event) {
    char line[64];
    if (write(evidence, line, snprintf(line, sizeof line, "%s %ld\n", event, token)) < 0) _exit(99);
}

static void on_signal(int number) {
    note("signalled");
    _exit(number);
}

static void linger(void) {
    sleep(LIFETIME_S);
    note("expired");
    _exit(98);
}

static void grow(int stubborn) {
    if (!fork()) linger();
    if (!fork()) {
        setsid();
        if (stubborn) signal(SIGTERM, SIG_IGN);
        if (fork()) _exit(0);
        if (!fork()) setpgid(0, 0);
        linger();
    }
}

int main(int count, char **words) {
    if (count != 5) return 97;
    const char *kind = words[3];
    int number = atoi(words[4]), inherited = 0;
    for (int descriptor = 3; descriptor < 32; descriptor++) inherited |= fcntl(descriptor, F_GETFD) >= 0;
    token = atol(words[2]);
    if (chdir(words[1])) return 96;
    evidence = open("witness", O_WRONLY | O_APPEND);
    if (!strcmp(kind, "bystander")) {
        for (int each = 1; each < SIGRTMIN; each++) signal(each, on_signal);
        return usleep(number * 1000);
    }
    struct flock byte = {.l_type = F_RDLCK, .l_start = token, .l_len = 1};
    if (fcntl(open("alive", O_RDONLY), F_OFD_SETLK, &byte)) return 95;
    note("started");
    if (inherited) note("inherited");
    int stays = !strcmp(kind, "tree") || !strcmp(kind, "stubborn");
    if (stays || !strcmp(kind, "leave")) grow(!strcmp(kind, "stubborn"));
    dprintf(1, "%ld\n", token);
    if (stays) linger();
    if (!strcmp(kind, "nap")) usleep(token % 40 * 100);
    return number;
}
