// The least that running a program can cost: vfork, execve and waitpid, and nothing else.
//
//   floor COUNT AT_ONCE PROGRAM [ARGUMENT...]
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

static void loop(long count, char **argv) {
    for (int status; count > 0; count--) {
        pid_t child = vfork();
        if (!child) {
            execve(argv[0], argv, environ);
            _exit(127);
        }
        if (waitpid(child, &status, 0) < 0 || status) exit(1);
    }
    exit(0);
}

int main(int count, char **words) {
    if (count < 4) return 2;
    int at_once = atoi(words[2]), status, failed = 0;
    for (int lane = 0; lane < at_once; lane++)
        if (!fork()) loop(atol(words[1]) / at_once, words + 3);
    while (wait(&status) > 0) failed |= status;
    return failed != 0;
}
