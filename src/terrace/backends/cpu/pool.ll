; The thread pool. runtime.py states its contract, and appends @pause and the @futex_* numbers.
;
; A launch deals its tasks out as one contiguous share a thread, so that successive launches over
; the same data find it in the same core's cache. A thread takes pieces from the front of its own
; share, then from the back of the others'. The launch is over when every piece has been run: it
; never waits for a worker as such, so one that is asleep or descheduled delays nobody.
;
; That means that a worker may look at a share at any time, even during a later launch. It is safe
; because a piece is claimed by one compare-and-swap of `range`, and the rest of the share is read
; only after that. The share cannot be rewritten until `pending` says that the piece is done.
;
; Shares count in units of `grain` tasks, so that both ends of a range fit in one word.

%Share = type {
  i64,      ; 0 range: threads << 48 | end << 24 | next, of the units that nobody has claimed
  i64,      ; 1 pending: units that have not finished
  i32,      ; 2 epoch: changes with each launch; the share's worker spins and sleeps on it
  %Job,     ; 3 a copy of the job, so that one cache line tells a worker everything
  [8 x i64] ;   CPUs fetch lines in pairs
}

%Job = type {
  ptr,      ; 0 task
  ptr,      ; 1 arguments
  i64,      ; 2 scratch bytes
  i64,      ; 3 first task
  i64       ; 4 tasks, from that one on
}

@shares = internal global [1024 x %Share] zeroinitializer, align 128
@asleep = internal global [1024 x i32] zeroinitializer, align 128

; The lowest failed piece of this launch, as its first unit << 32 | status. All ones if none.
@fault = internal global [16 x i64] [i64 -1, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0,
                                     i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 0], align 128
@scratch_key = internal global i32 0, align 128

; Whoever sets @busy owns the pool, and the two counts, which include the calling thread.
@busy = internal global i32 0, align 128
@started = internal global i64 1
@startable = internal global i64 1024

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i64 @syscall(i64, ...)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)

; ---- Entry points --------------------------------------------------------------------------------

; Called once, before any launch. Returns 0 on success.
define i32 @terrace_start() {
  %scratch_error = call i32 @pthread_key_create(ptr @scratch_key, ptr @free)
  %stack_error = call i32 @pthread_key_create(ptr @stack_key, ptr null)
  %error = or i32 %scratch_error, %stack_error
  ret i32 %error
}

; Called in a forked child, which has no workers, and perhaps half of another thread's launch.
define void @terrace_forked() {
  %started = load i64, ptr @started
  %bytes = mul i64 %started, 128
  call void @llvm.memset.p0.i64(ptr @shares, i8 0, i64 %bytes, i1 false)
  call void @llvm.memset.p0.i64(ptr @asleep, i8 0, i64 4096, i1 false)
  store i64 -1, ptr @fault
  store i64 1, ptr @started
  store i32 0, ptr @busy
  ret void
}

; While another thread owns the pool, this one works alone, and asks again after every piece.
define i32 @terrace_launch(ptr %task, ptr %arguments, i64 %tasks, i64 %scratch, i32 %limit) {
entry:
  %limit64 = sext i32 %limit to i64
  br label %next
next:
  %first = phi i64 [0, %entry], [%end, %alone]
  %left = sub i64 %tasks, %first
  %finished = icmp sle i64 %left, 0
  br i1 %finished, label %success, label %choose
choose:
  %threads = call i64 @llvm.smin.i64(i64 %limit64, i64 %left)
  %parallel = icmp sgt i64 %threads, 1
  br i1 %parallel, label %ask, label %alone
ask:
  %was_busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %owned = icmp eq i32 %was_busy, 0
  %sixteenth = lshr i64 %tasks, 4
  %some = add i64 %sixteenth, 1
  %piece = call i64 @llvm.smin.i64(i64 %some, i64 %left)
  br i1 %owned, label %together, label %alone
alone:
  %count = phi i64 [%left, %choose], [%piece, %ask]
  %end = add i64 %first, %count
  %status = call i32 @run(ptr %task, ptr %arguments, i64 %first, i64 %end, i64 %scratch)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %failure, label %next
together:
  %job0 = insertvalue %Job poison, ptr %task, 0
  %job1 = insertvalue %Job %job0, ptr %arguments, 1
  %job2 = insertvalue %Job %job1, i64 %scratch, 2
  %job3 = insertvalue %Job %job2, i64 %first, 3
  %job = insertvalue %Job %job3, i64 %left, 4
  %available = call i64 @start_workers(i64 %threads)
  call void @deal(%Job %job, i64 %available)
  call void @work(i64 0, i64 %available)
  %outcome = call i32 @collect(i64 %available)
  store atomic i32 0, ptr @busy release, align 4
  ret i32 %outcome
success:
  ret i32 0
failure:
  ret i32 %status
}

; ---- The calling thread --------------------------------------------------------------------------

; Returns how many of the wanted threads exist. Once the system refuses one, we stop asking.
define internal i64 @start_workers(i64 %wanted) {
entry:
  %attributes = alloca [16 x i64]
  %thread = alloca i64
  br label %next
next:
  %started = load i64, ptr @started
  %startable = load i64, ptr @startable
  %goal = call i64 @llvm.smin.i64(i64 %wanted, i64 %startable)
  %enough = icmp sge i64 %started, %goal
  br i1 %enough, label %done, label %start
start:
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 33554432) ; 32 MiB
  %index = inttoptr i64 %started to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @worker, ptr %index)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %give_up, label %count
count:
  %more = add i64 %started, 1
  store i64 %more, ptr @started
  br label %next
give_up:
  store i64 %started, ptr @startable
  br label %next
done:
  ret i64 %goal
}

; The tasks in a unit: 1 unless a launch has more than 2^23 tasks.
define internal i64 @grain(i64 %tasks) alwaysinline {
  %high = lshr i64 %tasks, 23
  %grain = add i64 %high, 1
  ret i64 %grain
}

; Fills the shares from the last to the first: a worker that sees its own may wake later ones.
define internal void @deal(%Job %job, i64 %threads) alwaysinline {
entry:
  %tasks = extractvalue %Job %job, 4
  %grain = call i64 @grain(i64 %tasks)
  %last_task = sub i64 %tasks, 1
  %last_unit = udiv i64 %last_task, %grain
  %units = add i64 %last_unit, 1
  %threads_bits = shl i64 %threads, 48
  br label %next
next:
  %above = phi i64 [%threads, %entry], [%index, %next]
  %end = phi i64 [%units, %entry], [%begin, %next]
  %index = sub i64 %above, 1
  %scaled = mul i64 %units, %index
  %begin = udiv i64 %scaled, %threads
  %count = sub i64 %end, %begin
  %end_bits = shl i64 %end, 24
  %ends = or i64 %end_bits, %begin
  %range = or i64 %threads_bits, %ends
  %share = getelementptr %Share, ptr @shares, i64 %index
  %pending_at = getelementptr %Share, ptr %share, i64 0, i32 1
  %epoch_at = getelementptr %Share, ptr %share, i64 0, i32 2
  %job_at = getelementptr %Share, ptr %share, i64 0, i32 3
  %old_epoch = load atomic i32, ptr %epoch_at monotonic, align 4
  %epoch = add i32 %old_epoch, 1
  store %Job %job, ptr %job_at
  store atomic i64 %count, ptr %pending_at monotonic, align 8
  store atomic i64 %range, ptr %share release, align 8
  store atomic i32 %epoch, ptr %epoch_at release, align 4
  %more = icmp ne i64 %index, 0
  br i1 %more, label %next, label %done
done:
  ret void
}

; Waits for the pieces that other threads are running, and returns the launch's status.
define internal i32 @collect(i64 %threads) alwaysinline {
entry:
  br label %poll
poll:
  %index = phi i64 [0, %entry], [%index, %wait], [%following, %advance]
  %spins = phi i64 [0, %entry], [%more_spins, %wait], [%spins, %advance]
  %pending_at = getelementptr %Share, ptr @shares, i64 %index, i32 1
  %pending = load atomic i64, ptr %pending_at acquire, align 8
  %settled = icmp eq i64 %pending, 0
  br i1 %settled, label %advance, label %wait
wait:
  %more_spins = call i64 @spin(i64 %spins)
  br label %poll
advance:
  %following = add i64 %index, 1
  %more = icmp ult i64 %following, %threads
  br i1 %more, label %poll, label %report
report:
  %fault = load atomic i64, ptr @fault monotonic, align 8
  %clean = icmp eq i64 %fault, -1
  br i1 %clean, label %success, label %failure
success:
  ret i32 0
failure:
  store atomic i64 -1, ptr @fault monotonic, align 8
  %status = trunc i64 %fault to i32
  ret i32 %status
}

; ---- Workers -------------------------------------------------------------------------------------

; Spins for 300 microseconds after each launch, then sleeps until the next.
define internal ptr @worker(ptr %argument) {
entry:
  %self = ptrtoint ptr %argument to i64
  %share = getelementptr %Share, ptr @shares, i64 %self
  %epoch_at = getelementptr %Share, ptr %share, i64 0, i32 2
  %asleep_at = getelementptr i32, ptr @asleep, i64 %self
  br label %idle
idle:
  %seen = phi i32 [0, %entry], [%epoch, %launched], [%seen, %sleep]
  %since = call i64 @terrace_nanoseconds()
  br label %poll
poll:
  %spins = phi i64 [0, %idle], [%more_spins, %wait], [%more_spins, %check_clock]
  %epoch = load atomic i32, ptr %epoch_at acquire, align 4
  %changed = icmp ne i32 %epoch, %seen
  br i1 %changed, label %launched, label %wait
wait:
  %more_spins = call i64 @spin(i64 %spins)
  %phase = and i64 %more_spins, 255
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %check_clock, label %poll
check_clock:
  %now = call i64 @terrace_nanoseconds()
  %waited = sub i64 %now, %since
  %tired = icmp sgt i64 %waited, 300000
  br i1 %tired, label %sleep, label %poll
sleep:
  ; Either the waker sees this flag, or the kernel sees the new epoch and does not let us sleep.
  store atomic i32 1, ptr %asleep_at seq_cst, align 4
  call void @futex(ptr %epoch_at, ptr @futex_wait, i32 %seen)
  store atomic i32 0, ptr %asleep_at monotonic, align 4
  br label %idle
launched:
  %range = load atomic i64, ptr %share monotonic, align 8
  %threads = lshr i64 %range, 48
  call void @work(i64 %self, i64 %threads)
  br label %idle
}

; One turn of a waiting loop. Now and then it offers the core to others, since with more threads
; than cores the one that we wait for may need it.
define internal i64 @spin(i64 %spins) alwaysinline {
entry:
  call void @pause()
  %more_spins = add i64 %spins, 1
  %phase = and i64 %more_spins, 255
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret i64 %more_spins
}

define i64 @terrace_nanoseconds() {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time) ; CLOCK_MONOTONIC
  %fraction_at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction_at
  %whole = mul i64 %seconds, 1000000000
  %total = add i64 %whole, %fraction
  ret i64 %total
}

define internal void @futex(ptr %word, ptr %operation_at, i32 %value) alwaysinline {
  %number = load i64, ptr @futex_syscall
  %operation = load i64, ptr %operation_at
  %value64 = zext i32 %value to i64
  call i64 (i64, ...) @syscall(i64 %number, ptr %word, i64 %operation, i64 %value64, ptr null)
  ret void
}

; ---- Every thread --------------------------------------------------------------------------------

; Wakes two more threads, so that no one makes many system calls, then empties every share.
define internal void @work(i64 %self, i64 %threads) {
entry:
  fence seq_cst
  %twice = shl i64 %self, 1
  %left = add i64 %twice, 1
  %right = add i64 %twice, 2
  call void @wake(i64 %left, i64 %threads)
  call void @wake(i64 %right, i64 %threads)
  br label %next
next:
  %visited = phi i64 [0, %entry], [%more_visited, %next]
  %ahead = add i64 %self, %visited
  %wrapped = sub i64 %ahead, %threads
  %index = call i64 @llvm.umin.i64(i64 %ahead, i64 %wrapped)
  call void @drain(i64 %self, i64 %index)
  %more_visited = add i64 %visited, 1
  %more = icmp ult i64 %more_visited, %threads
  br i1 %more, label %next, label %done
done:
  ret void
}

define internal void @wake(i64 %index, i64 %threads) {
entry:
  %wanted = icmp ult i64 %index, %threads
  br i1 %wanted, label %look, label %done
look:
  %asleep_at = getelementptr i32, ptr @asleep, i64 %index
  %asleep = load atomic i32, ptr %asleep_at monotonic, align 4
  %awake = icmp eq i32 %asleep, 0
  br i1 %awake, label %done, label %wake
wake:
  %epoch_at = getelementptr %Share, ptr @shares, i64 %index, i32 2
  call void @futex(ptr %epoch_at, ptr @futex_wake, i32 1)
  br label %done
done:
  ret void
}

; Claims and runs a quarter of what is left of a share, again and again: few claims when tasks are
; many, and single tasks at the end, where balance is decided.
define internal void @drain(i64 %self, i64 %index) alwaysinline {
entry:
  %share = getelementptr %Share, ptr @shares, i64 %index
  %pending_at = getelementptr %Share, ptr %share, i64 0, i32 1
  %job_at = getelementptr %Share, ptr %share, i64 0, i32 3
  %own = icmp eq i64 %self, %index
  br label %look
look:
  %range = load atomic i64, ptr %share monotonic, align 8
  %next = and i64 %range, u0xFFFFFF
  %upper = lshr i64 %range, 24
  %end = and i64 %upper, u0xFFFFFF
  %threads = lshr i64 %range, 48
  %left = sub i64 %end, %next
  %any = icmp ne i64 %left, 0
  %invited = icmp ult i64 %self, %threads ; We may be late, and this a launch for fewer threads.
  %open = and i1 %any, %invited
  br i1 %open, label %claim, label %done
claim:
  %quarter = lshr i64 %left, 2
  %count = call i64 @llvm.umax.i64(i64 %quarter, i64 1)
  %count_bits = shl i64 %count, 24
  %without_front = add i64 %range, %count
  %without_back = sub i64 %range, %count_bits
  %rest = select i1 %own, i64 %without_front, i64 %without_back
  %exchange = cmpxchg ptr %share, i64 %range, i64 %rest acquire monotonic
  %claimed = extractvalue {i64, i1} %exchange, 1
  br i1 %claimed, label %run, label %look
run:
  %back = sub i64 %end, %count
  %unit = select i1 %own, i64 %next, i64 %back
  %job = load %Job, ptr %job_at
  call void @run_piece(%Job %job, i64 %unit, i64 %count)
  atomicrmw sub ptr %pending_at, i64 %count release
  br label %look
done:
  ret void
}

; Only pieces above a failed one are skipped, so the lowest failing task always runs.
define internal void @run_piece(%Job %job, i64 %unit, i64 %count) alwaysinline {
entry:
  %fault = load atomic i64, ptr @fault monotonic, align 8
  %unit_bits = shl i64 %unit, 32
  %moot = icmp ugt i64 %unit_bits, %fault
  br i1 %moot, label %done, label %run
run:
  %task = extractvalue %Job %job, 0
  %arguments = extractvalue %Job %job, 1
  %scratch = extractvalue %Job %job, 2
  %first = extractvalue %Job %job, 3
  %tasks = extractvalue %Job %job, 4
  %grain = call i64 @grain(i64 %tasks)
  %end_unit = add i64 %unit, %count
  %from = mul i64 %unit, %grain
  %rounded = mul i64 %end_unit, %grain
  %to = call i64 @llvm.umin.i64(i64 %rounded, i64 %tasks)
  %begin = add i64 %first, %from
  %end = add i64 %first, %to
  %status = call i32 @run(ptr %task, ptr %arguments, i64 %begin, i64 %end, i64 %scratch)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %record, label %done
record:
  %status64 = zext i32 %status to i64
  %entry_bits = or i64 %unit_bits, %status64
  atomicrmw umin ptr @fault, i64 %entry_bits monotonic
  br label %done
done:
  ret void
}

; Runs tasks with this thread's scratch: a block whose first 64 bytes hold its capacity, and which
; is freed when the thread ends. The thread has none while they run, since a task that calls Python
; may come here again through another program.
define internal i32 @run(ptr %task, ptr %arguments, i64 %begin, i64 %end, i64 %bytes) {
entry:
  %key = load i32, ptr @scratch_key
  %old = call ptr @pthread_getspecific(i32 %key)
  %missing = icmp eq ptr %old, null
  br i1 %missing, label %grow, label %measure
measure:
  %capacity = load i64, ptr %old
  %fits = icmp ule i64 %bytes, %capacity
  br i1 %fits, label %ready, label %grow
grow:
  %padded = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 127)
  %size = and i64 %padded, -64
  %new = call ptr @aligned_alloc(i64 64, i64 %size)
  %refused = icmp eq ptr %new, null
  br i1 %refused, label %out_of_memory, label %keep
keep:
  store i64 %bytes, ptr %new
  call void @free(ptr %old)
  br label %ready
ready:
  %block = phi ptr [%old, %measure], [%new, %keep]
  %scratch = getelementptr i8, ptr %block, i64 64
  call i32 @pthread_setspecific(i32 %key, ptr null)
  %status = call i32 %task(ptr %arguments, i64 %begin, i64 %end, ptr %scratch)
  %nested = call ptr @pthread_getspecific(i32 %key)
  call void @free(ptr %nested)
  call i32 @pthread_setspecific(i32 %key, ptr %block)
  ret i32 %status
out_of_memory:
  ret i32 -1
}
